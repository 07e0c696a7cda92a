"""Conversion between text and tokens: tokenizer, chat template, detokenisation, stop strings, parsers and grammars."""
