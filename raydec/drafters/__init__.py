"""Drafters, which own their caches and return proposals."""
