"""Benchmarks and load tests on real models. Run one with `python -m loadtests.NAME`."""
