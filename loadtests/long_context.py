"""Decode speed and memory from 1K to 256K tokens, on a small Laguna-shaped model with random weights.

The caches are filled with random keys and values: a prefill of 256K tokens would take hours on a CPU.
"""

import random
import statistics
import tempfile
import time
from pathlib import Path

import torch
import transformers
from matplotlib.figure import Figure

from loadtests.report import Report
from raydec.core.scheduling.step_plan import Segment, StateUpdate
from raydec.engine.startup.machine import usable_cores
from raydec.models.batch import build_batch
from raydec.models.capacity import CacheConfig, Residency, pages_for
from raydec.models.config import read_spec
from raydec.models.layers.attention import Attention, RecurrentCache
from raydec.models.layers.resident_cache import ResidentCache
from raydec.models.sharding import Shard
from raydec.models.weights.checkpoint import Checkpoint
from raydec.models.weights.loader import load_decoder
from raydec.models.weights.source import locate
from raydec.models.weights.tensor_files import TensorFiles
from raydec.worker.model_runner import ModelRunner
from raydec_kernels import load_kernels

_LENGTHS, _BUDGET, _STEPS, _CHUNK = [1024 * 2**power for power in range(9)], 4096, 48, 512
_SHAPE = {
    "vocab_size": 8192,
    "hidden_size": 512,
    "intermediate_size": 2048,
    "num_hidden_layers": 8,
    "layer_types": ["full_attention", *["sliding_attention"] * 3] * 2,
    "num_attention_heads_per_layer": [12, 16, 16, 16] * 2,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "num_experts": 32,
    "moe_intermediate_size": 128,
    "shared_expert_intermediate_size": 128,
    "max_position_embeddings": _LENGTHS[-1] + _CHUNK,
}


def _segment(start: int, count: int, fresh: bool = False) -> Segment:
    tokens, end = random.choices(range(8192), k=count), start + count
    return Segment("long", tokens, start, list(range(pages_for(end))), 1, StateUpdate(0, start, end, fresh))


def _fill(runner: ModelRunner, start: int, end: int) -> None:
    """The full layers' pages. The rings hold the first chunk's keys, which cost the same to read."""
    for layer, cache in zip(runner.model.layers, runner.caches, strict=True):
        attention = layer.attention
        assert isinstance(attention, Attention) and not isinstance(cache, RecurrentCache)
        for first in range(start, end, _CHUNK) if not attention.spec.window else ():
            batch, rows = build_batch([_segment(first, _CHUNK)], 0, False), torch.randn(_CHUNK, 6 * 128)
            runner.model.kernels.rope_store(rows, batch.paged, attention.rotations, None, 0.0, cache.pages)
            if isinstance(cache, ResidentCache):
                cache.bound(batch.segments[0].pages[first // 16 :])


def _device_megabytes(runner: ModelRunner, length: int) -> float:
    """What attention reads from: the rings, and either the resident pages or all of the sequence's."""
    total = 0
    for layer, cache in zip(runner.model.layers, runner.caches, strict=True):
        assert isinstance(layer.attention, Attention) and not isinstance(cache, RecurrentCache)
        pages = cache.device if isinstance(cache, ResidentCache) else cache.pages
        total += 2 * pages.keys[: None if layer.attention.spec.window else pages_for(length)].nbytes
    return total / 1e6


def _measure(runner: ModelRunner) -> dict[str, list[float]]:
    for first in (0, _CHUNK):
        runner.run([_segment(first, _CHUNK, not first)])
    speeds, memory, growth = [], [], []
    for before, length in zip([_LENGTHS[0], *_LENGTHS], _LENGTHS, strict=False):
        _fill(runner, before, length)
        seconds = []
        for segment in [_segment(length + step, 1, not step) for step in range(_STEPS + 1)]:
            began = time.perf_counter()
            runner.run([segment])
            seconds.append(time.perf_counter() - began)
        speeds.append(1 / statistics.mean(seconds[1:]))
        memory.append(_device_megabytes(runner, length))
        if length in _LENGTHS[::4]:
            with torch.profiler.profile(profile_memory=True) as profile:
                runner.run([_segment(length + _STEPS + 1, 128)])
            growth.append(max(event.cpu_memory_usage for event in profile.events()) / 1e6)
    return {
        "tokens a second": speeds,
        "MB of cache on the device": memory,
        "MB of a 128-token prefill's largest tensor, at 1K, 16K and 256K": growth,
    }


def main() -> None:
    torch.set_num_threads(1)
    report = Report("long-context", f"measured in one process, on random weights and caches: means of {_STEPS} steps")
    with tempfile.TemporaryDirectory() as folder:
        transformers.LagunaForCausalLM(transformers.LagunaConfig(**_SHAPE)).bfloat16().save_pretrained(folder)
        checkpoint = Checkpoint(
            "laguna", read_spec(locate(folder)), TensorFiles(list(Path(folder).glob("*.safetensors")))
        )
        kernels = load_kernels("cpu", usable_cores())
        decoder = load_decoder(checkpoint, kernels, _LENGTHS[-1] + _CHUNK, Shard())
    report.note("contexts", _LENGTHS)
    figure = Figure((9, 3.5), layout="constrained")
    panels = dict(zip(("tokens a second", "MB of cache on the device"), figure.subplots(1, 2), strict=True))
    for name, residency in {"full attention": None, f"a budget of {_BUDGET}": Residency.of(_BUDGET)}.items():
        curves = _measure(
            ModelRunner(decoder, CacheConfig(pages=pages_for(_LENGTHS[-1] + _CHUNK), residency=residency))
        )
        report.note(name, curves)
        for label, axes in panels.items():
            axes.plot([f"{length // 1024}K" for length in _LENGTHS], curves[label], "o-", label=name)
    for label, axes in panels.items():
        axes.set(xlabel="tokens of context", ylabel=label, ylim=0)
        axes.legend()
    figure.suptitle("Decoding on a small Laguna-shaped model, measured")
    figure.savefig(report.path(".png"), dpi=110)
    report.finish()


if __name__ == "__main__":
    main()
