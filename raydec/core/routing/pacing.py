"""How long a stream's tokens are held back, so that several of them share one message or one chunk.

A chunk costs Ray Serve about a millisecond, which is more than a token costs a busy replica. Each of the two hops
to the client therefore has a minimum interval, which grows with that hop's load. A stream's first and last tokens
never wait for either.
"""

_STREAMS_PER_INTERVAL = 3  # each further group of this many running streams adds one `stream_interval_ms`
_MAX_INTERVAL_MULTIPLE = 5
_MAX_ROUTER_CHUNKS_PER_SECOND = 600


def replica_interval_seconds(stream_interval_ms: int, num_running: int) -> float:
    """Returns the minimum time between a replica's messages to one router."""
    multiple = min(max(num_running / _STREAMS_PER_INTERVAL, 1), _MAX_INTERVAL_MULTIPLE)
    return stream_interval_ms / 1000 * multiple


def router_interval_seconds(num_running: int) -> float:
    """Returns the minimum time between a router's chunks to one client."""
    return num_running / _MAX_ROUTER_CHUNKS_PER_SECOND
