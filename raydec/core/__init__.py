"""Requests, scheduling, speculation policy and routing policy, as pure Python.

Nothing here uses torch, a clock or I/O, so the simulator can run the same code that serves.
"""
