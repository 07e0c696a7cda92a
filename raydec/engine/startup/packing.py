"""Writes the packed shard of each of a replica's ranks, for `raydec fetch --shards`."""

from collections.abc import Iterator
from pathlib import Path

from raydec.core.errors import SetupError
from raydec.engine.startup.checkpoints import open_checkpoint
from raydec.engine.startup.model_runner import build_kernels, check_gpu_kernels
from raydec.engine.startup.resolved_config import ResolvedConfig
from raydec.models.weights.loader import write_packed_shard
from raydec.models.weights.packed_shard import PackedShard
from raydec_kernels.stored_weights import StoresWeights


def write_shards(resolved: ResolvedConfig) -> Iterator[Path]:
    """Packs the target for this machine's kernels, one rank after another. Yields each file once it is whole."""
    target = resolved.target
    kernels = build_kernels(resolved)
    if not isinstance(kernels, StoresWeights):
        raise SetupError(f"the {kernels.name} kernels don't pack weights, so they have no use for --shards")
    check_gpu_kernels(resolved, kernels)  # how a GPU packs depends on which fast paths pass
    checkpoint = open_checkpoint(target)
    for shard in resolved.shards:
        packed = PackedShard.of(target.source, target.spec, shard, kernels)
        try:
            write_packed_shard(checkpoint, kernels, shard, packed)
        except OSError as error:
            raise SetupError(f"can't write {packed.path}: {error.strerror}") from error
        yield packed.path
