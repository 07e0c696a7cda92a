"""Continuous batching inside one engine: the scheduler, its sequences, and the bookkeeping of the KV cache.

A page here is what vLLM calls a KV block. Start with `scheduler.py`.
"""
