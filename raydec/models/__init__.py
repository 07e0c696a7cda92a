"""Model families, sharding, checkpoints and the forward pass."""
