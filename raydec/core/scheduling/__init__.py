"""Continuous batching inside one engine: the scheduler, its sequences, and the KV cache's pages."""
