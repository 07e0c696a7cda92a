"""Trains a block drafter for a target, from prompts alone."""
