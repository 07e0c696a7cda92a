"""The router's cap on a request's draft depth. The replica's gate chooses each step's depth under that cap."""

from raydec.core.settings import EngineSettings

# A replica's streams share this many draft tokens per step, since a large batch has no spare compute for more.
_SHARED_DRAFT_TOKENS_PER_STEP = 128


def depth_cap(settings: EngineSettings, requested: int | None, streams_per_replica: float) -> int:
    """Returns the cap for a request that is being dispatched. It stays fixed while the request runs on that replica.

    `requested` is the client's own cap. `streams_per_replica` counts queued streams as well as running ones.
    """
    if settings.drafter == "none":
        return 0
    if isinstance(settings.depth, int):
        cap = settings.depth
    else:
        batch_size = min(max(streams_per_replica, 1), settings.max_running)
        cap = min(settings.max_depth, int(_SHARED_DRAFT_TOKENS_PER_STEP / batch_size))
    return cap if requested is None else min(cap, requested)
