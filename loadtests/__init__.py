"""Benchmarks and load scenarios, each one command: `python -m loadtests.NAME`."""
