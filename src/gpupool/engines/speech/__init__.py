"""Speech to text: a recording is decoded, cut at its pauses, and read by Whisper in batches."""
