"""OpenAI's Responses wire format. Its modules have the same jobs as those of `openai/`."""
