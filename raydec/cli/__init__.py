"""The raydec command."""
