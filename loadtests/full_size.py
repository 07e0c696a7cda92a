"""Loads one rank of each given model at full size on the meta device, with the real loader, and counts its bytes."""

import math
import shutil
import tempfile
from pathlib import Path

import torch
import typer

from loadtests.report import LoadTestReport
from raydec.models.config import read_spec
from raydec.models.decoder import packed_weights
from raydec.models.sharding import Shard
from raydec.models.sizes import kv_bytes_per_token, parameter_count, weight_bytes
from raydec.models.spec import ModelSpec
from raydec.models.weights.checkpoint import Checkpoint
from raydec.models.weights.loader import load_decoder
from raydec.models.weights.source import locate_model
from raydec.selftest.generated import GeneratedTensors
from raydec_kernels import load_kernels


def read_spec_from_config(config: Path) -> ModelSpec:
    """Reads a model's spec from a copy of its config.json, under any name."""
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(config, Path(folder, "config.json"))
        return read_spec(locate_model(folder))


def load_on_meta_device(spec: ModelSpec, shard: Shard) -> tuple[int, int]:
    """Loads a rank on the meta device. Returns the bytes of its matrices, and of its largest single read."""
    kernels = load_kernels("reference", 1)
    kernels.device = torch.device("meta")
    tensors = GeneratedTensors(spec, kernels.device)
    decoder = load_decoder(Checkpoint(spec.family, spec, tensors), kernels, 16, shard)
    bytes_by_weight = {id(weight): weight.nbytes for weight in packed_weights(decoder)}  # tied weights count once
    return sum(bytes_by_weight.values()), tensors.largest_read


def main(configs: list[Path], tp: int = 4) -> None:
    """Check each model's loaded size against the planner's count. CONFIGS are copies of config.json files."""
    report = LoadTestReport("full-size", f"counted on the meta device, for rank 0 of {tp}")
    for config in configs:
        spec = read_spec_from_config(config)
        shard = Shard(0, tp)
        loaded_bytes, largest_read = load_on_meta_device(spec, shard)
        sizes = {
            "billions of parameters": parameter_count(spec) / 1e9,
            "GB a rank": loaded_bytes / 1e9,
            "GB of the largest read": largest_read / 1e9,
            "KB of float32 cache a token": kv_bytes_per_token(spec, shard) / 1e3,
        }
        report.check(config.stem, sizes, math.isclose(loaded_bytes, weight_bytes(spec, shard), rel_tol=0.01))
    report.finish()


if __name__ == "__main__":
    typer.run(main)
