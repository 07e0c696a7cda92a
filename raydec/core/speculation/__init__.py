"""The gate, which decides how many draft tokens to request and verify, and the models that it decides by."""
