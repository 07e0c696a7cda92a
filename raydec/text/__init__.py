"""Between text and tokens: tokenizer, chat template, incremental decoding and stop strings."""
