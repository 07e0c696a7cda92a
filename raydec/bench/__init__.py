"""Measures servers: workloads, clients, rounds and reports."""
