"""Predicts fit and speed from a config, and simulates a fleet with those step times."""
