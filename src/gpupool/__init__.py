"""One OpenAI-compatible endpoint on the machines that you already own."""
