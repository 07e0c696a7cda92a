"""Builds ranks of real configs at full size on the meta device, through the loader that serves."""

import math
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

import torch
import typer
from torch import Tensor

from loadtests.report import Report
from raydec.models.checkpoint import Checkpoint
from raydec.models.config import read_spec
from raydec.models.layout import all_parts
from raydec.models.loader import load_decoder
from raydec.models.parts import stored_as
from raydec.models.sharding import Shard
from raydec.models.sizes import kv_bytes_per_token, parameter_count, weight_bytes
from raydec.models.source import locate
from raydec.models.spec import ModelSpec
from raydec.models.tensor_files import DTYPES, Entry
from raydec_kernels import Weight, load_kernels


class _Headers:
    """The tensors that a config implies, with no bytes behind them."""

    def __init__(self, spec: ModelSpec) -> None:
        self.entries: dict[str, Entry] = {}
        self.largest_read = 0
        for part in all_parts(spec, Shard()):
            scheme = spec.quantization.scheme_of(part.name_of(0)) if part.linear else None
            for stored in stored_as(part, scheme):
                entry = Entry(Path(), 0, stored.shape, stored.types[0])
                self.entries |= {part.name_of(expert) + stored.suffix: entry for expert in part.experts or [0]}

    def read(self, name: str, index: int | None, rows: range, columns: range | None = None) -> Tensor:
        entry = self.entries[name]
        width = len(columns) if columns else math.prod(entry.shape[1 if index is None else 2 :])
        tensor = torch.empty(len(rows), width, dtype=DTYPES[entry.type], device="meta")
        self.largest_read = max(self.largest_read, tensor.nbytes)
        return tensor


def _weights(value: Any) -> Iterator[Weight]:
    if isinstance(value, Weight):
        yield value
    elif isinstance(value, list) or is_dataclass(value):
        for item in value if isinstance(value, list) else (getattr(value, field.name) for field in fields(value)):
            yield from _weights(item)


def spec_of(config: Path) -> ModelSpec:
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(config, Path(folder, "config.json"))
        return read_spec(locate(folder))


def build(spec: ModelSpec, shard: Shard) -> tuple[int, int]:
    """The bytes of the rank's matrices, and of the largest piece that it read."""
    headers = _Headers(spec)
    decoder = load_decoder(Checkpoint(spec.family, spec, headers), load_kernels("reference", 1), 16, shard)
    return sum({id(weight): weight.nbytes for weight in _weights(decoder)}.values()), headers.largest_read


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
