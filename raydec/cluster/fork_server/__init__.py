"""Forks the workers of a private Ray cluster from one process that has already imported what they need.

Serve's controller, the proxy, a router, a replica and its ranks each start only after the one before, and each would
spend seconds importing Ray Serve, torch or transformers. `session.py` starts the fork server (`server.py`) while the
command is still checking its settings. Ray then runs `launcher.py` in place of each worker, and that asks for a fork.
"""
