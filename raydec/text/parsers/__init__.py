"""Reasoning and tool calls in each model's chat format: parsing them, replaying them in prompts, and enforcing them."""
