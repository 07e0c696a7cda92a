"""The memory-bandwidth limit: how fast this machine's cores can read, with no arithmetic to speak of."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from raydec.engine.machine import usable_cores
from raydec.models.config import read_spec
from raydec.models.sizes import footprint
from raydec.models.source import locate


def read_bandwidth() -> float:
    """Bytes a second. numpy asks for huge pages, and scans for a maximum with the widest vectors."""
    cores, seconds = usable_cores(), []
    parts = np.array_split(np.ones(1 << 29, np.int32), cores)
    with ThreadPoolExecutor(cores) as threads:
        for _ in range(15):
            began = time.perf_counter()
            list(threads.map(np.max, parts))
            seconds.append(time.perf_counter() - began)
    return 2**31 / statistics.median(seconds)


def step_bytes(model: str, all_experts: bool = False) -> float:
    """The weights that a step reads: for one token, or for a batch that wakes every expert."""
    work = footprint(read_spec(locate(model)))
    return work.dense_bytes + work.expert_bytes * (work.experts if all_experts else work.top_k)
