"""Between text and token ids: the tokenizer, chat templates, streamed decoding and stop strings."""
