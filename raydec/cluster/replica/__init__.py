"""The replica deployment, and the rank and drafter actors that it owns."""
