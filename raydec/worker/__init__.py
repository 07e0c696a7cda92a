"""One rank: a plan in, tokens out."""
