"""Sizes a replica's caches from the memory that its weights leave."""

from collections.abc import Iterable
from dataclasses import replace

from raydec.core.errors import SetupError
from raydec.core.settings import EngineSettings
from raydec.engine.blueprint import Model
from raydec.engine.machine import available_memory
from raydec.models.capacity import PAGE_SIZE, pages_for
from raydec.models.sharding import Shard, all_shards
from raydec.models.sizes import page_bytes, state_bytes, weight_bytes

_DEFAULT_CACHE_BYTES = 4e9
_PROCESS_BYTES = 0.6e9  # a rank's, besides its weights and its cache
_LEAST_CACHE_TOKENS = 256


def _with_pages(model: Model, pages: int) -> Model:
    return replace(model, capacity=replace(model.capacity, pages=pages))


def stored_page_bytes(drafters: Iterable[Model]) -> int:
    """What each of the target's pages brings with it for learned drafters."""
    return sum(PAGE_SIZE * model.spec.hidden * model.capacity.element_bytes for model in drafters if model.learned)


def size_caches(
    settings: EngineSettings, target: Model, drafters: dict[str, Model], replicas_here: int
) -> tuple[int, Model, dict[str, Model]]:
    """The target's cache in tokens, and every model with its pages."""
    shards = [(target, shard) for shard in all_shards(settings.tp, settings.pp, settings.expert_parallel)]
    shards += [(drafter, Shard()) for drafter in drafters.values()]
    weights, running = sum(weight_bytes(model.spec, shard) for model, shard in shards), _PROCESS_BYTES * len(shards)
    state = sum(state_bytes(model.spec, shard, model.capacity) for model, shard in shards)
    paged = sum(page_bytes(model.spec, shard, model.capacity) for model, shard in shards)
    per_token = max((paged + stored_page_bytes(drafters.values())) / PAGE_SIZE, 1)
    on_gpu = target.capacity.on_gpu  # where this is only a bound, and the ranks measure what fits
    memory = available_memory() / replicas_here if replicas_here and not on_gpu else float("inf")
    spare = memory - weights - running - state
    context = settings.max_model_len or target.spec.max_positions
    roomy = min(min(_DEFAULT_CACHE_BYTES, spare / 2) / per_token, context * settings.max_running)
    roomy = context * settings.max_running if on_gpu and not target.capacity.residency else roomy
    tokens = settings.kv_cache_tokens or max(int(roomy), settings.max_model_len or min(context, _LEAST_CACHE_TOKENS))
    cache, drafters = tokens * per_token, dict(drafters)
    for name, drafter in drafters.items():  # its streams slide, so more pages than this would never be held
        a_stream = pages_for(settings.draft_context + drafter.capacity.step_tokens) + 2
        a_page = max(page_bytes(drafter.spec, Shard(), drafter.capacity), 1)
        affordable = max(int(_DEFAULT_CACHE_BYTES / a_page), a_stream) if on_gpu else pages_for(tokens)
        drafters[name] = _with_pages(drafter, min(pages_for(tokens), a_stream * drafter.capacity.streams, affordable))
        cache -= (pages_for(tokens) - drafters[name].capacity.pages) * a_page
    if cache > spare:
        advice = "use a smaller model, or quantize it"
        if spare > _LEAST_CACHE_TOKENS * per_token:
            advice = "lower max_model_len or kv_cache_tokens"
        elif spare + state > _LEAST_CACHE_TOKENS * per_token:
            advice = "lower max_running, state_snapshots or draft_context"
        slots = f"{state / 1e9:.1f} GB for its streams' state, " if state else ""
        raise SetupError(
            f"too little memory: a replica needs {weights / 1e9:.1f} GB for weights, {slots}{cache / 1e9:.1f} GB "
            f"for a KV cache of {tokens} tokens and {running / 1e9:.1f} GB to run, "
            f"and {memory / 1e9:.1f} GB is available to it; {advice}"
        )
    return tokens, _with_pages(target, pages_for(tokens)), drafters
