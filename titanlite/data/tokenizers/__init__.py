"""Reading tokenizers. Every format is converted to a `tokenizers.Tokenizer`."""
