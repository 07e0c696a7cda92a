"""Builds ranks of real configs at full size on the meta device, through the loader that serves."""

import math
import shutil
import tempfile
from pathlib import Path

import torch
import typer

from loadtests.report import Report
from raydec.models.config import read_spec
from raydec.models.decoder import weights_of
from raydec.models.sharding import Shard
from raydec.models.sizes import kv_bytes_per_token, parameter_count, weight_bytes
from raydec.models.spec import ModelSpec
from raydec.models.weights.checkpoint import Checkpoint
from raydec.models.weights.loader import load_decoder
from raydec.models.weights.source import locate
from raydec.selftest.generated import GeneratedTensors
from raydec_kernels import load_kernels


def spec_of(config: Path) -> ModelSpec:
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(config, Path(folder, "config.json"))
        return read_spec(locate(folder))


def build(spec: ModelSpec, shard: Shard) -> tuple[int, int]:
    """The bytes of the rank's matrices, and of the largest piece that it read."""
    kernels = load_kernels("reference", 1)
    kernels.device = torch.device("meta")
    headers = GeneratedTensors(spec, kernels.device)
    decoder = load_decoder(Checkpoint(spec.family, spec, headers), kernels, 16, shard)
    return sum({id(weight): weight.nbytes for weight in weights_of(decoder)}.values()), headers.largest_read


def main(configs: list[Path], tp: int = 4) -> None:
    """CONFIGS are copies of models' config.json."""
    report = Report("full-size", f"counted on the meta device, for rank 0 of {tp}")
    for config in configs:
        spec, shard = spec_of(config), Shard(0, tp)
        built, largest = build(spec, shard)
        sizes = {
            "billions of parameters": parameter_count(spec) / 1e9,
            "GB a rank": built / 1e9,
            "GB of the largest read": largest / 1e9,
            "KB of float32 cache a token": kv_bytes_per_token(spec, shard) / 1e3,
        }
        report.check(config.stem, sizes, math.isclose(built, weight_bytes(spec, shard), rel_tol=0.01))
    report.finish()


if __name__ == "__main__":
    typer.run(main)
