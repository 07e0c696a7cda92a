"""Which heads and MLP columns a tensor-parallel rank holds."""

from dataclasses import dataclass

from raydec.core.errors import SetupError
from raydec.models.spec import ModelSpec


@dataclass(frozen=True)
class Shard:
    rank: int = 0
    size: int = 1

    def part(self, count: int) -> range:
        return range(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def kv_heads(self, spec: ModelSpec) -> range:
        """Those that this rank's query heads use: with 8 and 2 heads on 4 ranks, 0, 0, 1 and 1."""
        queries, group = self.part(spec.heads), spec.heads // spec.kv_heads
        return range(queries[0] // group, queries[-1] // group + 1)


def check_tp(spec: ModelSpec, size: int) -> None:
    narrowest = min(spec.mlp_width, spec.experts.width if spec.experts else spec.mlp_width)
    working = [
        tp
        for tp in range(1, min(spec.heads, narrowest) + 1)
        if spec.heads % tp == 0 and (spec.kv_heads % tp == 0 or tp % spec.kv_heads == 0)
    ]
    if size not in working:
        raise SetupError(
            f"tp {size} doesn't divide this model's {spec.heads} query heads and {spec.kv_heads} KV heads; "
            f"sizes that do: {', '.join(map(str, working))}"
        )
