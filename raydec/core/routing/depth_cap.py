"""The router's half of gating: each request's cap on its draft depth."""

from raydec.core.settings import EngineSettings

_DRAFTS_A_STEP = 128  # a replica's streams share this many, since under load spare rows are gone


def depth_cap(settings: EngineSettings, requested: int | None, streams_a_replica: float) -> int:
    if settings.drafter == "none":
        return 0
    if isinstance(settings.depth, int):
        cap = settings.depth
    else:
        # Queued streams don't share a step. The gate, which sees each step, may still choose 0.
        sharing = min(max(streams_a_replica, 1), settings.max_running)
        cap = min(settings.max_depth, int(_DRAFTS_A_STEP / sharing))
    return cap if requested is None else min(cap, requested)
