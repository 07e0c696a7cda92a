"""Sizes a replica's caches from the memory that its weights leave."""

from collections.abc import Iterable
from dataclasses import replace

from raydec.core.errors import SetupError
from raydec.core.settings import EngineSettings
from raydec.engine.startup.machine import available_memory
from raydec.engine.startup.resolved_config import ResolvedModel
from raydec.models.capacity import PAGE_SIZE, pages_for
from raydec.models.sharding import Shard, all_shards
from raydec.models.sizes import page_bytes, state_bytes, weight_bytes

_DEFAULT_CACHE_BYTES = 4e9
_PROCESS_BYTES = 0.6e9  # a rank's, besides its weights and its cache
_LEAST_CACHE_TOKENS = 256


def _with_pages(model: ResolvedModel, pages: int) -> ResolvedModel:
    return replace(model, cache_config=replace(model.cache_config, pages=pages))


def stored_page_bytes(drafters: Iterable[ResolvedModel]) -> int:
    """What each of the target's pages brings with it for learned drafters."""
    return sum(
        PAGE_SIZE * model.spec.hidden_size * model.cache_config.element_bytes for model in drafters if model.learned
    )


def size_caches(
    settings: EngineSettings, target: ResolvedModel, drafters: dict[str, ResolvedModel], replicas_here: int
) -> tuple[int, ResolvedModel, dict[str, ResolvedModel]]:
    """The target's cache in tokens, and every model with its pages."""
    shards = [(target, shard) for shard in all_shards(settings.tp, settings.pp, settings.expert_parallel)]
    shards += [(drafter, Shard()) for drafter in drafters.values()]
    weights, running = sum(weight_bytes(model.spec, shard) for model, shard in shards), _PROCESS_BYTES * len(shards)
    state = sum(state_bytes(model.spec, shard, model.cache_config) for model, shard in shards)
    paged = sum(page_bytes(model.spec, shard, model.cache_config) for model, shard in shards)
    per_token = max((paged + stored_page_bytes(drafters.values())) / PAGE_SIZE, 1)
    on_gpu = target.cache_config.on_gpu  # where this is only a bound, and the ranks measure what fits
    memory = available_memory() / replicas_here if replicas_here and not on_gpu else float("inf")
    spare = memory - weights - running - state
    context = settings.max_model_len or target.spec.max_positions
    roomy = min(min(_DEFAULT_CACHE_BYTES, spare / 2) / per_token, context * settings.max_running)
    roomy = context * settings.max_running if on_gpu and not target.cache_config.residency else roomy
    tokens = settings.kv_cache_tokens or max(int(roomy), settings.max_model_len or min(context, _LEAST_CACHE_TOKENS))
    cache, drafters = tokens * per_token, dict(drafters)
    for name, drafter in drafters.items():  # its streams slide, so more pages than this would never be held
        a_stream = pages_for(settings.draft_context + drafter.cache_config.step_tokens) + 2
        a_page = max(page_bytes(drafter.spec, Shard(), drafter.cache_config), 1)
        affordable = max(int(_DEFAULT_CACHE_BYTES / a_page), a_stream) if on_gpu else pages_for(tokens)
        drafters[name] = _with_pages(
            drafter, min(pages_for(tokens), a_stream * drafter.cache_config.streams, affordable)
        )
        cache -= (pages_for(tokens) - drafters[name].cache_config.pages) * a_page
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
