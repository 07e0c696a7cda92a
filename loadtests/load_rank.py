"""Loads rank 1 of 4 from a model's folder on the CPU kernels, and prints the time and the memory as JSON.

`loadtests.loading` runs this file as a script, so that it can import an earlier checkout of raydec too.
"""

import json
import resource
import sys
import time
from typing import Any

import torch

from raydec.engine.startup.machine import usable_cores
from raydec.models.config import read_spec
from raydec.models.decoder import packed_weights
from raydec.models.sharding import Shard
from raydec.models.weights.checkpoint import Checkpoint
from raydec.models.weights.loader import load_decoder
from raydec.models.weights.source import locate_model
from raydec_kernels import WeightMatrix, load_kernels
from raydec_kernels.check_cases import random_matrix

SHARD = Shard(tp_rank=1, tp_size=4)


def main(folder: str, mode: str) -> None:
    """`mode` is "checkpoint", "shard", or "pack" to write that shard."""
    torch.set_num_threads(1)
    source = locate_model(folder)
    spec = read_spec(source)
    kernels: Any = load_kernels("cpu", usable_cores(), "auto")
    for weight_format in ("matmul", "int4"):  # so that no kernel is compiled while the clock runs
        kernels.pack([WeightMatrix(random_matrix(weight_format, 32, 32))])
    options = {}
    if mode != "checkpoint":
        from raydec.models.weights.loader import write_packed_shard
        from raydec.models.weights.packed_shard import PackedShard

        options["packed"] = PackedShard.of(source, spec, SHARD, kernels)
    started_at = time.perf_counter()
    checkpoint = Checkpoint(folder, spec, source.open_tensors())
    weight_bytes = 0
    if mode == "pack":
        write_packed_shard(checkpoint, kernels, SHARD, options["packed"])
    else:
        decoder = load_decoder(checkpoint, kernels, 16, SHARD, None, None, **options)
        weight_bytes = sum(weight.nbytes for weight in packed_weights(decoder))
    seconds = time.perf_counter() - started_at
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
    print(json.dumps({"seconds": seconds, "peak_bytes": peak_bytes, "weight_bytes": weight_bytes}))


if __name__ == "__main__":
    main(*sys.argv[1:])
