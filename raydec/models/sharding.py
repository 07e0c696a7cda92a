"""Which layers, heads, MLP columns and experts each rank holds, under tensor (TP) and pipeline (PP) parallelism."""

from dataclasses import dataclass

from raydec.core.errors import SetupError
from raydec.core.settings import EngineSettings
from raydec.models.cache_config import PAGE_SIZE
from raydec.models.spec import ModelSpec

# An MLP is split at a multiple of the first of these column counts that fits. They are the usual sizes of a
# quantisation group, and the least that a 4-bit matrix can be cut at.
_MLP_SPLIT_ALIGNMENTS = (32, 16, 8)


def _even_split(count: int, index: int, num_parts: int) -> range:
    """Part `index` of range(count). The parts' lengths differ by at most one."""
    return range(count * index // num_parts, count * (index + 1) // num_parts)


def element_range(units: range, unit_size: int, offset: int = 0) -> range:
    """Converts a range of equal units, such as heads, to their elements: heads 2 and 3 of size 64 are 128 to 255."""
    return range(offset + units.start * unit_size, offset + units.stop * unit_size)


@dataclass(frozen=True)
class Shard:
    """One rank's place in the TP/PP layout. The default is the whole model on a single rank."""

    tp_rank: int = 0  # within its pipeline stage
    tp_size: int = 1
    pp_rank: int = 0  # its pipeline stage
    pp_size: int = 1
    expert_parallel: bool = False  # each TP rank holds some experts whole, instead of a slice of every expert
    context_parallel: bool = False  # each TP rank caches some of the positions of an MLA layer, instead of all

    @property
    def is_first_stage(self) -> bool:
        return self.pp_rank == 0

    @property
    def is_last_stage(self) -> bool:
        return self.pp_rank == self.pp_size - 1

    def local_range(self, count: int) -> range:
        """This rank's share of `count` items, such as heads or vocabulary rows, split evenly over the TP ranks."""
        return _even_split(count, self.tp_rank, self.tp_size)

    def local_mlp_columns(self, intermediate_size: int) -> range:
        """This rank's share of an MLP's intermediate size.

        The split falls between quantisation groups if every rank can have one, even if some ranks then get one more.
        """
        for alignment in _MLP_SPLIT_ALIGNMENTS:
            if intermediate_size % alignment == 0 and intermediate_size >= alignment * self.tp_size:
                return element_range(self.local_range(intermediate_size // alignment), alignment)
        return self.local_range(intermediate_size)

    def local_layers(self, spec: ModelSpec) -> range:
        """The indices of the layers in this rank's pipeline stage: an even share, cut only where the layers allow."""
        even = _even_split(len(spec.layers), self.pp_rank, self.pp_size)
        if self.pp_size == 1:
            return even
        cuts = [index for index, layer in enumerate(spec.layers) if not layer.attention.needs_previous_layer]
        cuts.append(len(spec.layers))
        return range(*(min(cuts, key=lambda cut: abs(cut - wanted)) for wanted in (even.start, even.stop)))


UNSHARDED = Shard()


def all_shards(tp: int, pp: int, expert_parallel: bool, context_parallel: bool = False) -> list[Shard]:
    """A replica's shards, in rank order. The last stage comes first, so that the engine on rank 0 has the logits."""
    return [
        Shard(tp_rank, tp, pp_rank, pp, expert_parallel, context_parallel)
        for pp_rank in reversed(range(pp))
        for tp_rank in range(tp)
    ]


def target_shards(settings: EngineSettings) -> list[Shard]:
    return all_shards(settings.tp, settings.pp, settings.expert_parallel, settings.decode_context_parallel)


def drafter_shards(settings: EngineSettings, is_learned: bool) -> list[Shard]:
    """A drafter's shards, of which shard i is on the device of rank i. Only a learned drafter can have several."""
    return all_shards(settings.drafter_tp if is_learned else 1, pp=1, expert_parallel=False)


def check_layout(spec: ModelSpec, tp: int, pp: int, expert_parallel: bool) -> None:
    """Raises SetupError if the model can't be sharded this way. For a bad `tp`, the message lists those that work."""
    layers = set(spec.layers)
    if expert_parallel and not any(layer.mlp.num_experts for layer in layers):
        raise SetupError("expert_parallel needs a model with experts, and this one has none")
    if pp > len(spec.layers):
        raise SetupError(f"pp {pp} is more than this model's {len(spec.layers)} layers")
    if not all(shard.local_layers(spec) for shard in all_shards(1, pp, expert_parallel=False)):
        raise SetupError(f"pp {pp} would leave a stage empty, since layers that share an indexer stay in one stage")
    max_heads = max(layer.attention.num_heads for layer in layers)
    valid_sizes = [
        size
        for size in range(1, max_heads + 1)
        if all(each.can_split(size, expert_parallel) for layer in layers for each in (layer.attention, layer.mlp))
    ]
    if tp not in valid_sizes:
        what = "heads and experts" if expert_parallel else "heads"
        listed = ", ".join(map(str, valid_sizes))
        raise SetupError(f"tp {tp} doesn't divide this model's {what}; sizes that do: {listed}")


def check_target_layout(spec: ModelSpec, settings: EngineSettings) -> None:
    """Raises SetupError if the target can't be sharded as the settings say."""
    check_layout(spec, settings.tp, settings.pp, settings.expert_parallel)
    for layer in set(spec.layers):
        layer.attention.check_settings(settings)
    if not settings.decode_context_parallel:
        return
    if not any(layer.attention.can_split_cache for layer in spec.layers):
        raise SetupError(
            "decode_context_parallel needs a model with MLA; this one's KV cache is already split by heads"
        )
    if PAGE_SIZE % settings.tp:
        raise SetupError(f"decode_context_parallel needs a tp that divides a page's {PAGE_SIZE} tokens")


def check_drafter_layout(name: str, spec: ModelSpec, drafter_tp: int) -> None:
    """Raises SetupError if a learned drafter can't be sharded `drafter_tp` ways."""
    try:
        check_layout(spec, drafter_tp, pp=1, expert_parallel=False)
    except SetupError as error:
        raise SetupError(f"drafter {name}: drafter_{error}") from error
