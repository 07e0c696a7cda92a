"""Times one rank of Kimi's shapes as it loads at TP 4: from the checkpoint, and from its packed shard.

The checkpoint is generated: one MoE layer, and a vocabulary cut so that the experts have their real share of the bytes.
"""

import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from functools import cache
from pathlib import Path

import torch
import typer
from safetensors.torch import save_file

from loadtests.report import LoadTestReport
from raydec.models.config import read_spec
from raydec.models.weights.source import SHARDS_FOLDER, SINGLE_FILE, locate_model
from raydec.models.weights.tensor_files import DTYPES
from raydec.selftest.generated import GeneratedTensors

_ONE_MOE_LAYER = {"num_hidden_layers": 1, "first_k_dense_replace": 0, "vocab_size": 4096}
_NO_SPECIAL_TOKENS = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
_NUM_FILES = 8
_READ_BYTES = 4 << 20


@cache
def _random_bytes(nbytes: int) -> torch.Tensor:
    return torch.randint(64, (nbytes,), dtype=torch.uint8)  # no float of such bytes is NaN


def generate_checkpoint(config_path: Path, folder: Path) -> None:
    config = json.loads(config_path.read_bytes())
    config["text_config"] |= _ONE_MOE_LAYER | _NO_SPECIAL_TOKENS
    (folder / "config.json").write_text(json.dumps(config))
    entries = GeneratedTensors(read_spec(locate_model(str(folder))), torch.device("meta")).entries
    names = sorted(entries)
    file_by_name = {name: f"{index * _NUM_FILES // len(names)}-{SINGLE_FILE}" for index, name in enumerate(names)}
    for file in set(file_by_name.values()):
        tensors = {}
        for name in (name for name in names if file_by_name[name] == file):
            dtype = DTYPES[entries[name].type]
            shape = entries[name].shape
            tensors[name] = _random_bytes(math.prod(shape) * dtype.itemsize).clone().view(dtype).view(shape)
        save_file(tensors, folder / file)
    (folder / f"{SINGLE_FILE}.index.json").write_text(json.dumps({"weight_map": file_by_name}))


def drop_from_file_cache(folder: Path) -> None:
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def time_plain_read(path: Path) -> dict[str, float]:
    """Reads a file from start to end into one small buffer."""
    buffer = bytearray(_READ_BYTES)
    started_at = time.perf_counter()
    with path.open("rb", buffering=0) as file:
        while file.readinto(buffer):
            pass
    return {"seconds": time.perf_counter() - started_at}


def load_rank(folder: Path, mode: str, checkout: Path = Path(__file__).parents[1]) -> dict[str, float]:
    environment = os.environ | {"PYTHONPATH": f"{checkout}{os.pathsep}{checkout / 'kernels'}"}
    script = str(Path(__file__).with_name("load_rank.py"))
    command = [sys.executable, "-P", "-W", "error::UserWarning", script, str(folder), mode]
    return dict(json.loads(subprocess.check_output(command, env=environment)))


def main(config: Path, baseline: Path | None = None, rounds: int = 3, folder: Path | None = None) -> None:
    """CONFIG is a copy of Kimi-K2.5's config.json. --baseline is a checkout of raydec to compare with.

    The checkpoint and the shard take 13 GB in --folder, where they are kept, or else in a temporary one.
    """
    report = LoadTestReport("loading", f"measured, the median of {rounds} loads in turn, each with an empty file cache")
    with tempfile.TemporaryDirectory() as scratch:
        model = folder or Path(scratch)
        if not (model / f"{SINGLE_FILE}.index.json").exists():
            generate_checkpoint(config, model)
        report.note("GB in the checkpoint", sum(path.stat().st_size for path in model.glob("*.safetensors")) / 1e9)
        load_rank(model, "pack")
        (shard,) = (model / SHARDS_FOLDER).iterdir()
        report.note("GB in the shard", shard.stat().st_size / 1e9)
        contenders = {
            "plain read of the shard": lambda: time_plain_read(shard),
            "from the shard": lambda: load_rank(model, "shard"),
            "from the checkpoint": lambda: load_rank(model, "checkpoint"),
        }
        if baseline:
            contenders["baseline"] = lambda: load_rank(model, "checkpoint", baseline)
        runs = defaultdict(list)
        for _ in range(rounds):
            for name, run in contenders.items():
                drop_from_file_cache(model)
                runs[name].append(run())
    seconds = {name: statistics.median(run["seconds"] for run in each) for name, each in runs.items()}
    for name, each in runs.items():
        report.note(f"seconds, {name}", [run["seconds"] for run in each])
    report.at_least(
        "from the shard, to a plain read", seconds["plain read of the shard"] / seconds["from the shard"], 0.7
    )
    if baseline:
        report.at_least("from the checkpoint, to the baseline", seconds["baseline"] / seconds["from the checkpoint"], 3)
    for name in ("from the shard", "from the checkpoint"):
        extra_bytes = max(run["peak_bytes"] - run["weight_bytes"] for run in runs[name])
        report.at_most(f"GB of peak memory beyond the weights, {name}", extra_bytes / 1e9, 2)
    report.finish()


if __name__ == "__main__":
    typer.run(main)
