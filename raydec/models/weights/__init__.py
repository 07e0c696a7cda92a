"""Finds, checks and loads a checkpoint's weights."""
