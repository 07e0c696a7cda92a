"""The memory-bandwidth limit: how fast this machine's cores can read, with no arithmetic to speak of."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import torch

from raydec.engine.startup.machine import usable_cores
from raydec.models.config import read_spec
from raydec.models.sizes import model_cost
from raydec.models.weights.source import locate
from raydec_kernels.cpu.arena import Arena


@numba.njit(nogil=True)
def _scan(words: np.ndarray) -> int:
    total = 0
    for index in range(len(words)):
        total ^= words[index]
    return total


def read_bandwidth() -> float:
    """Bytes a second: the median of 20 passes over 2 GiB of huge pages."""
    cores, seconds = usable_cores(), []
    parts = np.array_split(Arena().zeros((1 << 28,), torch.int64).fill_(1).numpy(), cores)
    with ThreadPoolExecutor(cores) as threads:
        for _ in range(20):
            began = time.perf_counter()
            list(threads.map(_scan, parts))
            seconds.append(time.perf_counter() - began)
    return 2**31 / statistics.median(seconds)


def step_bytes(model: str, all_experts: bool = False) -> float:
    """The weights that a step reads: for one token, or for a batch that wakes every expert."""
    work = model_cost(read_spec(locate(model)))
    return work.dense_bytes + work.expert_bytes * (work.experts if all_experts else work.top_k)
