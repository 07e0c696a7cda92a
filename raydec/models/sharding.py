"""Which layers, heads, columns and experts a rank holds."""

from dataclasses import dataclass

from raydec.core.errors import SetupError
from raydec.models.spec import AttentionSpec, DeltaNetSpec, LayerSpec, ModelSpec, MoeSpec


def _share(count: int, index: int, among: int) -> range:
    return range(count * index // among, count * (index + 1) // among)


@dataclass(frozen=True)
class Shard:
    tp_rank: int = 0  # among the tensor-parallel ranks of its stage
    tp_size: int = 1
    pp_rank: int = 0
    pp_size: int = 1
    expert_parallel: bool = False  # expert parallelism, instead of a slice of each

    @property
    def is_first_stage(self) -> bool:
        return self.pp_rank == 0

    @property
    def is_last_stage(self) -> bool:
        return self.pp_rank == self.pp_size - 1

    def part(self, count: int) -> range:
        return _share(count, self.tp_rank, self.tp_size)

    def columns(self, width: int) -> range:
        """Cut between quantisation groups where there are enough, even if ranks then differ by one."""
        unit = next(
            unit for unit in (32, 16, 8, 1) if unit == 1 or (width % unit == 0 and width >= unit * self.tp_size)
        )
        return spread(self.part(width // unit), unit)

    def kv_heads(self, attention: AttentionSpec) -> range:
        """Those that this rank's query heads use: with 8 and 2 heads on 4 ranks, 0, 0, 1 and 1."""
        queries, group = self.part(attention.heads), attention.heads // attention.kv_heads
        return range(queries[0] // group, queries[-1] // group + 1)

    def layers(self, spec: ModelSpec) -> range:
        return _share(len(spec.layers), self.pp_rank, self.pp_size)

    def experts(self, experts: MoeSpec) -> range:
        return self.part(experts.count) if self.expert_parallel else range(experts.count)


def spread(heads: range, size: int, offset: int = 0) -> range:
    """The values of those heads."""
    return range(offset + heads.start * size, offset + heads.stop * size)


def all_shards(tp: int, pp: int, whole_experts: bool) -> list[Shard]:
    """The last stage comes first, so that rank 0, which runs the engine, has the logits."""
    return [Shard(rank, tp, stage, pp, whole_experts) for stage in reversed(range(pp)) for rank in range(tp)]


def _splits(layer: LayerSpec, tp: int, whole_experts: bool) -> bool:
    attention, mlp = layer.attention, layer.mlp
    heads = attention.key_heads if isinstance(attention, DeltaNetSpec) else attention.heads
    kv_heads = attention.kv_heads if isinstance(attention, AttentionSpec) else 1
    widths = [mlp.width]
    if isinstance(mlp, MoeSpec):
        widths = [mlp.count if whole_experts else mlp.width, mlp.shared_width or tp]
    return heads % tp == 0 and (kv_heads % tp == 0 or tp % kv_heads == 0) and tp <= min(widths)


def check_layout(spec: ModelSpec, tp: int, pp: int, whole_experts: bool) -> None:
    layers = set(spec.layers)
    if whole_experts and not any(isinstance(layer.mlp, MoeSpec) for layer in layers):
        raise SetupError("expert_parallel needs a model with experts, and this one has none")
    if pp > len(spec.layers):
        raise SetupError(f"pp {pp} is more than this model's {len(spec.layers)} layers")
    most = max(layer.attention.heads for layer in layers)
    working = [size for size in range(1, most + 1) if all(_splits(layer, size, whole_experts) for layer in layers)]
    if tp not in working:
        parts = "heads and experts" if whole_experts else "heads"
        raise SetupError(f"tp {tp} doesn't divide this model's {parts}; sizes that do: {', '.join(map(str, working))}")
