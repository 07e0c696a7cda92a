"""The `raydec` command line: one module for each command, and the flags and config file that they share."""
