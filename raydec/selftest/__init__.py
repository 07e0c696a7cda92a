"""Checks and times the kernels, the collectives and the engine on this machine, offline and on generated weights."""
