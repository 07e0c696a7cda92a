"""OpenAI's wire format: request bodies and responses."""
