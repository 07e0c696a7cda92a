"""Capacity planning: predicts memory use and speed from a model's config, and simulates a fleet of replicas."""
