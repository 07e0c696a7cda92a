"""The engine's step loop, the code that builds an engine, and the Python API. Start with `engine.py`."""
