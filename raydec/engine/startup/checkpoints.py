"""Opens the weight files of a resolved model, downloading them first if they are not on this machine."""

from raydec.engine.startup.resolved_config import ResolvedModel
from raydec.models.learned.loader import LearnedCheckpoint
from raydec.models.sharding import UNSHARDED, Shard
from raydec.models.weights.checkpoint import Checkpoint
from raydec.models.weights.packed_shard import PackedShard
from raydec_kernels import Kernels
from raydec_kernels.stored_weights import StoresWeights


def packed_shard_of(model: ResolvedModel, shard: Shard, kernels: Kernels) -> PackedShard | None:
    """Returns the rank's packed shard, if `raydec fetch --shards` has written one."""
    if not isinstance(kernels, StoresWeights) or not model.source.has_packed_shards():
        return None
    packed = PackedShard.of(model.source, model.spec, shard, kernels)
    return packed if packed.path.exists() else None


def open_checkpoint(model: ResolvedModel) -> Checkpoint:
    return Checkpoint(model.source.name, model.spec, model.source.open_tensors())


def open_learned_checkpoint(
    drafter: ResolvedModel, target: ResolvedModel, shard: Shard = UNSHARDED
) -> LearnedCheckpoint:
    """A learned drafter may borrow the target's embedding and LM head, so both checkpoints are opened."""
    assert drafter.learned
    return LearnedCheckpoint(drafter.source, drafter.spec, drafter.learned, open_checkpoint(target), shard)


def check_weights(model: ResolvedModel, target: ResolvedModel) -> None:
    """Raises `SetupError` unless the tensors in a model's files are those that its config implies. It loads none."""
    if model.learned:
        open_learned_checkpoint(model, target)  # opening it checks it
    else:
        open_checkpoint(model).check()
