"""Runs a target's other ranks as child processes on this machine, for an engine that has no Ray.

Each child reads its setup, and then each step's segments, from a pipe that only its parent holds. It exits when that
pipe closes, so none outlives its parent.
"""

import os
import pickle
import subprocess
import sys
import threading
import time
import weakref
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from raydec.core.errors import SetupError
from raydec.engine.startup.drafters import follow_rank0
from raydec.engine.startup.kernel_checks import warn_of_fallback
from raydec.engine.startup.machine import child_environment
from raydec.engine.startup.model_runner import build_kernels, build_runner, check_gpu_kernels
from raydec.engine.startup.process_group import join_process_group, max_hidden_size
from raydec.engine.startup.resolved_config import ResolvedConfig
from raydec.worker.collectives import join_rendezvous_store, min_across_ranks, open_rendezvous_store
from raydec.worker.model_runner import ModelRunner

if TYPE_CHECKING:
    from raydec.models.weights.loader import Progress

_HOST = "127.0.0.1"
_PARENT_POLL_SECONDS = 1.0


def _load_rank(resolved: ResolvedConfig, rank: int, store: dist.Store, progress: "Progress | None") -> ModelRunner:
    num_ranks = resolved.settings.num_ranks
    if resolved.on_gpu:
        torch.cuda.set_device(rank)
    kernels = build_kernels(resolved, num_ranks)
    reduce_min = min_across_ranks(store, rank, num_ranks)
    check_gpu_kernels(resolved, kernels, min_across_ranks=reduce_min)
    shard = resolved.shards[rank]
    group = join_process_group(store, shard, kernels, _HOST, max_hidden_size(resolved), warn_of_fallback)
    return build_runner(resolved, resolved.target, kernels, shard, group, progress, reduce_min)


def _end(children: list[subprocess.Popen[bytes]]) -> None:
    for child in children:
        child.kill()
        child.communicate()


class FollowerProcesses:
    """Ranks 1 and up. They end when this object is garbage collected."""

    def __init__(self, resolved: ResolvedConfig) -> None:
        self._resolved = resolved
        self._store = open_rendezvous_store(_HOST)
        environment = child_environment()
        command = [sys.executable, "-P", "-m", __name__]
        self._children = [
            # A process group of its own keeps Ctrl-C from it, so the engine stays usable after an interrupt.
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, process_group=0)
            for _ in range(1, resolved.settings.num_ranks)
        ]
        weakref.finalize(self, _end, self._children)

    def load(self, progress: "Progress | None") -> ModelRunner:
        """Loads every rank, and returns rank 0's runner."""
        for rank, child in enumerate(self._children, 1):
            assert child.stdout
            if not child.stdout.read(1):  # it writes a byte once its imports have succeeded
                raise SetupError(f"rank {rank} exited as it started")
            _send(child, (self._resolved, rank, self._store.port))
        return _load_rank(self._resolved, 0, self._store, progress)

    def broadcast(self, message: Any) -> None:
        """Sends a step's segments, or a draft command."""
        for child in self._children:
            _send(child, message)


def _send(child: subprocess.Popen[bytes], message: Any) -> None:
    assert child.stdin
    pickle.dump(message, child.stdin)
    child.stdin.flush()


def _exit_with_parent(parent_pid: int) -> None:
    """A rank that is loading, or waiting in a collective, would not notice that its pipe has closed."""
    while os.getppid() == parent_pid:
        time.sleep(_PARENT_POLL_SECONDS)
    os._exit(1)


def _follow() -> None:
    threading.Thread(target=_exit_with_parent, args=(os.getppid(),), daemon=True).start()
    torch.set_num_threads(1)
    os.write(1, b"1")
    os.dup2(2, 1)  # the parent reads no more of that pipe
    resolved, rank, port = pickle.load(sys.stdin.buffer)
    runner = _load_rank(resolved, rank, join_rendezvous_store(_HOST, port), None)
    with suppress(EOFError):
        follow_rank0(resolved, runner, lambda: pickle.load(sys.stdin.buffer))


if __name__ == "__main__":
    _follow()
