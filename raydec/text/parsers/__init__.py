"""How chat models write reasoning and tool calls: reading it, replaying it, and holding a model to it."""
