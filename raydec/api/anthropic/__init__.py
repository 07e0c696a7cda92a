"""Anthropic's Messages wire format. Its modules have the same jobs as those of `openai/`."""
