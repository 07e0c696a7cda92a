"""What fits in a replica's devices, counted from the layout that the loader follows."""

from dataclasses import dataclass, replace

from raydec.models.capacity import PAGE_SIZE, CacheConfig, Residency
from raydec.models.sharding import Shard
from raydec.models.sizes import kv_bytes_per_token, page_bytes, state_bytes, weight_bytes
from raydec.planner.assumptions import Assumptions
from raydec.planner.planned_model import PlannedModel


@dataclass(frozen=True)
class Room:
    """One device's bytes."""

    weights: int  # the target's
    drafter: int  # its weights
    free: float  # for streams, after those, the snapshots and the reserve
    stream: int  # rings, recurrent state and resident pages
    token: float

    def streams(self, context: int, least_cache: int) -> int:
        if (spare := self.free - least_cache * self.token) < 0:
            return 0
        streams = self.free // (self.stream + context * self.token)
        return int(min(streams, spare // self.stream) if self.stream else streams)


@dataclass(frozen=True)
class Memory:
    rooms: tuple[Room, ...]
    kv_bytes: int  # the target's, a token on the rank that keeps most
    least_cache: int  # tokens that the settings insist on

    def streams(self, context: int) -> int:
        return min(room.streams(context, self.least_cache) for room in self.rooms)

    def shortfall(self, streams: int, context: int) -> float:
        """Bytes that the fullest device lacks."""
        tokens = max(streams * context, self.least_cache)
        return max(0, *(streams * room.stream + tokens * room.token - room.free for room in self.rooms))

    def cache_tokens(self, streams: int) -> int:
        """That are left once this many streams have their slots."""
        return max(min(int((room.free - streams * room.stream) // room.token) for room in self.rooms), 0)


def capacity_of(subject: PlannedModel, on_gpu: bool) -> CacheConfig:
    """For one stream."""
    settings = subject.settings
    return CacheConfig(
        pages=0,
        step_tokens=settings.max_batch_tokens,
        depth=settings.depth if isinstance(settings.depth, int) else settings.max_depth,
        fp8=settings.kv_cache_dtype == "fp8",
        on_gpu=on_gpu,
        residency=Residency.of(settings.resident_tokens) if settings.resident_tokens else None,
    )


def _room(subject: PlannedModel, shard: Shard, assumed: Assumptions) -> Room:
    spec, settings, one = subject.spec, subject.settings, capacity_of(subject, assumed.on_gpu)
    weights, drafting, stream = weight_bytes(spec, shard), 0, state_bytes(spec, shard, one)
    snapshots = replace(one, streams=0, snapshots=settings.state_snapshots * settings.prefix_cache)
    token, on_host = page_bytes(spec, shard, one) / PAGE_SIZE, assumed.on_gpu and bool(one.residency)
    token -= kv_bytes_per_token(spec, shard, one.element_bytes) * on_host
    if (
        (drafter := subject.drafter) and shard.is_last_stage and not shard.tp_rank
    ):  # it is whole, and shares rank 0's device
        own = CacheConfig(pages=0, step_tokens=max(drafter.block, one.depth) + 1, on_gpu=assumed.on_gpu)
        drafting = weight_bytes(drafter.spec, Shard())
        stream += state_bytes(drafter.spec, Shard(), own)
        token += kv_bytes_per_token(drafter.spec, Shard(), own.element_bytes)
        token += drafter.spec.hidden_size * own.element_bytes * (drafter.learned and not on_host)
    free = 1e9 * (assumed.memory_gb - assumed.reserve_gb) - weights - drafting - state_bytes(spec, shard, snapshots)
    return Room(weights, drafting, free, stream, max(token, 1))


def count_memory(subject: PlannedModel, assumed: Assumptions) -> Memory:
    """Of each stage, the first rank has the biases and the last has any odd columns."""
    settings, element_bytes = subject.settings, capacity_of(subject, assumed.on_gpu).element_bytes
    shards = [
        Shard(rank, settings.tp, stage, settings.pp, settings.expert_parallel)
        for stage in range(settings.pp)
        for rank in sorted({0, settings.tp - 1})
    ]
    return Memory(
        tuple(_room(subject, shard, assumed) for shard in shards),
        max(kv_bytes_per_token(subject.spec, shard, element_bytes) for shard in shards),
        max(settings.max_model_len or 0, settings.kv_cache_tokens or 0),
    )
