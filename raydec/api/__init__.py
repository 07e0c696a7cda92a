"""OpenAI's schemas and routes. No Ray, no torch."""
