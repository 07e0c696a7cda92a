"""Everything that runs on Ray. No other package imports Ray.

A deployment is one Ray Serve application. Routers (`router/`) take HTTP requests and dispatch them to replicas
(`replica/`), each of which owns the rank actors that hold the model and a drafter actor. Ray places, starts and scales
these processes, but an actor call is too slow for an engine step, so they talk over their own sockets (`transport/`).
"""
