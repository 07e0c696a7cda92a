"""Requests, scheduling, pages and the gate: integers in, integers out. No torch, no clock, no I/O."""
