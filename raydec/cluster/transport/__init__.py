"""How a deployment's processes exchange messages and status without Ray's actor calls."""
