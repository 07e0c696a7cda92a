"""Sizes a replica's KV caches from the memory that its weights leave free.

For a GPU this gives only an upper bound. The ranks then measure how much of it fits, in `gpu.py`.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from raydec.core.errors import SetupError
from raydec.core.settings import EngineSettings
from raydec.engine.startup.machine import available_memory
from raydec.engine.startup.resolved_config import ResolvedModel
from raydec.models.cache_config import PAGE_SIZE, CacheConfig, pages_for
from raydec.models.sharding import Shard, drafter_shards, target_shards
from raydec.models.sizes import page_bytes, state_bytes, weight_bytes
from raydec.models.spec import ModelSpec

_MAX_DEFAULT_CACHE_BYTES = 4e9  # for a KV cache in host memory, and for a drafter's on a GPU
_MAX_DEFAULT_CACHE_SHARE = 0.5  # of the host memory that is free for it
_MIN_DEFAULT_CACHE_TOKENS = 256
_DEFAULT_HOST_CACHE_BYTES_PER_GPU = 8e9
_HOST_SNAPSHOT_SHARE = 0.5  # of the tier in host memory, for a model that needs snapshots
_PROCESS_OVERHEAD_BYTES = 0.6e9  # per rank or drafter, besides its weights and its caches
_MIN_HOST_PAGE_BYTES = 4096  # bounds the index too, for a model whose pages hold little or nothing
_BF16_BYTES = 2
_EXTRA_DRAFTER_PAGES = 2  # per request: the first page, which is kept, and one that the window covers only in part


class SizedCaches(NamedTuple):
    """The models with their numbers of pages set."""

    kv_cache_tokens: int  # the size of the target's cache
    target: ResolvedModel
    drafters: dict[str, ResolvedModel]


@dataclass(frozen=True, kw_only=True)
class _MemoryBudget:
    """The memory of one replica, in bytes, summed over its ranks and drafters."""

    host: float  # this replica's part of the host's free memory, or infinite if it runs elsewhere
    available: float  # where its weights go
    weights: int
    overhead: float
    state: int  # the state slots of sliding and recurrent layers
    per_token: float  # of KV cache, and of the hidden states stored beside it

    @property
    def free_for_cache(self) -> float:
        return self.available - self.weights - self.overhead - self.state

    @property
    def default_cache_limit(self) -> float:
        """The most that a cache in host memory takes by default."""
        return min(_MAX_DEFAULT_CACHE_BYTES, self.free_for_cache * _MAX_DEFAULT_CACHE_SHARE)


def cache_config_without_pages(
    settings: EngineSettings, spec: ModelSpec, step_tokens: int, *, on_gpu: bool
) -> CacheConfig:
    """A cache config for `size_caches` to complete. `step_tokens` is the most that one step writes for a request."""
    return CacheConfig(
        num_pages=0,
        max_running=min(settings.max_running, settings.max_batch_tokens),
        num_snapshots=settings.state_snapshots if spec.needs_state_slots and settings.prefix_cache else 0,
        max_step_tokens=step_tokens,
        max_depth=settings.depth if isinstance(settings.depth, int) else settings.max_depth,
        on_gpu=on_gpu,
    )


def hidden_state_bytes_per_page(target: ResolvedModel, drafters: Iterable[ResolvedModel], num_kept_taps: int) -> int:
    """The size of the hidden states that are stored for learned drafters beside each of the target's pages."""
    if num_kept_taps:
        return PAGE_SIZE * num_kept_taps * target.spec.hidden_size * _BF16_BYTES
    return sum(
        PAGE_SIZE * model.spec.hidden_size * model.cache_config.element_bytes for model in drafters if model.learned
    )


def size_caches(
    settings: EngineSettings,
    target: ResolvedModel,
    drafters: dict[str, ResolvedModel],
    replicas_here: int,
    num_kept_taps: int = 0,
) -> SizedCaches:
    """Chooses every model's number of pages, or raises `SetupError` if the replica can't fit in memory.

    `replicas_here` share this machine's memory. With 0 they run elsewhere, and memory is not checked.
    """
    budget = _memory_budget(settings, target, drafters, replicas_here, num_kept_taps)
    tokens = settings.kv_cache_tokens or _default_cache_tokens(settings, target, budget)
    target_pages = pages_for(tokens)
    cache_bytes = tokens * budget.per_token
    sized_drafters = {}
    for name, drafter in drafters.items():
        sized_drafters[name] = with_drafter_pages(settings, drafter, target_pages)
        drafter_pages = sized_drafters[name].cache_config.num_pages
        # The budget counts every drafter's cache as being as long as the target's.
        cache_bytes -= (target_pages - drafter_pages) * _drafter_page_bytes(drafter)
    if cache_bytes > budget.free_for_cache:
        raise _too_little_memory(budget, tokens, cache_bytes)
    host_bytes = _host_cache_bytes(settings, target, budget, cache_bytes)
    page_state_bytes = hidden_state_bytes_per_page(target, drafters.values(), num_kept_taps)
    target = _with_host_cache(settings, _with_pages(target, target_pages), host_bytes, page_state_bytes)
    return SizedCaches(tokens, target, sized_drafters)


def _host_cache_bytes(
    settings: EngineSettings, target: ResolvedModel, budget: _MemoryBudget, cache_bytes: float
) -> float:
    """On a CPU both tiers are the same memory, so by default the second gets only what the first leaves unused."""
    if not settings.prefix_cache or target.cache_config.residency:
        return 0
    if settings.host_cache_gb is None:
        if target.cache_config.on_gpu:
            return min(_DEFAULT_HOST_CACHE_BYTES_PER_GPU * settings.num_ranks, budget.host * _MAX_DEFAULT_CACHE_SHARE)
        return max(budget.default_cache_limit - cache_bytes, 0)
    free_bytes = budget.host if target.cache_config.on_gpu else budget.free_for_cache - cache_bytes
    if settings.host_cache_gb * 1e9 > free_bytes:
        raise SetupError(
            f"host_cache_gb is {settings.host_cache_gb}, and only {free_bytes / 1e9:.1f} GB is free for each replica's"
        )
    return settings.host_cache_gb * 1e9


def _with_host_cache(
    settings: EngineSettings, target: ResolvedModel, num_bytes: float, page_state_bytes: int
) -> ResolvedModel:
    """Divides the tier in host memory into pages and snapshots. `page_state_bytes` are a page's hidden states."""
    cache_config = target.cache_config
    shards = target_shards(settings)
    num_snapshots = 0
    if cache_config.num_snapshots:
        all_slots_bytes = sum(state_bytes(target.spec, shard, cache_config) for shard in shards)
        snapshot_bytes = all_slots_bytes / cache_config.num_state_slots
        num_snapshots = int(_HOST_SNAPSHOT_SHARE * num_bytes / snapshot_bytes)
        num_bytes -= num_snapshots * snapshot_bytes
    bytes_per_page = sum(page_bytes(target.spec, shard, cache_config) for shard in shards) + page_state_bytes
    num_pages = int(num_bytes / max(bytes_per_page, _MIN_HOST_PAGE_BYTES))
    return replace(
        target, cache_config=replace(cache_config, num_host_pages=num_pages, num_host_snapshots=num_snapshots)
    )


def _memory_budget(
    settings: EngineSettings,
    target: ResolvedModel,
    drafters: dict[str, ResolvedModel],
    replicas_here: int,
    num_kept_taps: int,
) -> _MemoryBudget:
    shards = [(target, shard) for shard in target_shards(settings)]
    shards += [(each, shard) for each in drafters.values() for shard in drafter_shards(settings, bool(each.learned))]
    bytes_per_page = sum(page_bytes(model.spec, shard, model.cache_config) for model, shard in shards)
    bytes_per_page += hidden_state_bytes_per_page(target, drafters.values(), num_kept_taps)
    host = available_memory() / replicas_here if replicas_here else math.inf
    return _MemoryBudget(
        host=host,
        available=math.inf if target.cache_config.on_gpu else host,
        weights=sum(weight_bytes(model.spec, shard) for model, shard in shards),
        overhead=_PROCESS_OVERHEAD_BYTES * len(shards),
        state=sum(state_bytes(model.spec, shard, model.cache_config) for model, shard in shards),
        per_token=max(bytes_per_page / PAGE_SIZE, 1),
    )


def _default_cache_tokens(settings: EngineSettings, target: ResolvedModel, budget: _MemoryBudget) -> int:
    """Enough for every running request at full length, within the default limits on host memory."""
    max_length = settings.max_model_len or target.spec.max_position_embeddings
    tokens: float = max_length * settings.max_running
    pages_are_in_host_memory = not target.cache_config.on_gpu or target.cache_config.residency
    if pages_are_in_host_memory:
        tokens = min(budget.default_cache_limit / budget.per_token, tokens)
    min_tokens = settings.max_model_len or min(max_length, _MIN_DEFAULT_CACHE_TOKENS)
    return max(int(tokens), min_tokens)


def _drafter_page_bytes(drafter: ResolvedModel) -> int:
    return max(page_bytes(drafter.spec, Shard(), drafter.cache_config), 1)


def _drafter_pages(settings: EngineSettings, drafter: ResolvedModel, target_pages: int) -> int:
    """A drafter keeps only each request's latest `draft_context` tokens, so it may need fewer pages than the target."""
    cache_config = drafter.cache_config
    pages_per_request = pages_for(settings.draft_context + cache_config.max_step_tokens) + _EXTRA_DRAFTER_PAGES
    pages = min(target_pages, pages_per_request * cache_config.max_running)
    if cache_config.on_gpu:
        affordable_pages = int(_MAX_DEFAULT_CACHE_BYTES / _drafter_page_bytes(drafter))
        pages = min(pages, max(affordable_pages, pages_per_request))
    return pages


def with_drafter_pages(settings: EngineSettings, drafter: ResolvedModel, target_pages: int) -> ResolvedModel:
    return _with_pages(drafter, _drafter_pages(settings, drafter, target_pages))


def _with_pages(model: ResolvedModel, pages: int) -> ResolvedModel:
    return replace(model, cache_config=replace(model.cache_config, num_pages=pages))


def _too_little_memory(budget: _MemoryBudget, cache_tokens: int, cache_bytes: float) -> SetupError:
    min_cache_bytes = _MIN_DEFAULT_CACHE_TOKENS * budget.per_token
    if budget.free_for_cache > min_cache_bytes:
        advice = "lower max_model_len or kv_cache_tokens"
    elif budget.free_for_cache + budget.state > min_cache_bytes:
        advice = "lower max_running, state_snapshots or draft_context"
    else:
        advice = "use a smaller model, or quantize it"
    state = f"{budget.state / 1e9:.1f} GB for sliding-window and recurrent state, " if budget.state else ""
    return SetupError(
        f"too little memory: a replica needs {budget.weights / 1e9:.1f} GB for weights, {state}"
        f"{cache_bytes / 1e9:.1f} GB for a KV cache of {cache_tokens} tokens and {budget.overhead / 1e9:.1f} GB "
        f"for its processes, and {budget.available / 1e9:.1f} GB is available to it; {advice}"
    )
