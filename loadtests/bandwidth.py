"""Measures this machine's memory bandwidth, which limits the speed of decoding."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import torch

from raydec.engine.startup.machine import usable_cores
from raydec.models.config import read_spec
from raydec.models.sizes import model_cost
from raydec.models.weights.source import locate_model
from raydec_kernels.cpu.arena import Arena

_BUFFER_BYTES = 2 << 30
_REPEATS = 20


@numba.njit(nogil=True)
def _scan(words: np.ndarray) -> int:
    """Reads every word, with as little arithmetic as possible."""
    total = 0
    for index in range(len(words)):
        total ^= words[index]
    return total


def read_bandwidth() -> float:
    """Returns the bytes per second at which all cores together read a buffer of huge pages."""
    cores = usable_cores()
    words = Arena().zeros((_BUFFER_BYTES // 8,), torch.int64).fill_(1).numpy()
    slices = np.array_split(words, cores)
    seconds = []
    with ThreadPoolExecutor(cores) as threads:
        for _ in range(_REPEATS):
            began = time.perf_counter()
            list(threads.map(_scan, slices))
            seconds.append(time.perf_counter() - began)
    return _BUFFER_BYTES / statistics.median(seconds)


def step_bytes(model: str, all_experts: bool = False, quantize: str = "none") -> float:
    """Returns the bytes of weights that a step reads: for one token, or for a batch that activates every expert."""
    cost = model_cost(read_spec(locate_model(model)).quantized_on_load(quantize))
    return cost.dense_bytes + cost.expert_bytes * (cost.num_experts if all_experts else cost.top_k)
