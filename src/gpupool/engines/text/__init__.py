"""Between text and token ids: the tokenizer, chat templates, grammars, and reading a reply as it streams."""
