"""Start-up: resolves the settings against the model and the machine, then builds the engine."""
