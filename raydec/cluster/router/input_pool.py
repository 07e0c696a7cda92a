"""A router's queue of input jobs, and the processes that run them. This is the API's `InputWorkers`."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from raydec.cluster.router.input_process import InputProcess

_BYTES_PER_SECOND_OF_WAITING = 100_000  # a smaller body overtakes a larger one, until that has waited for its size
_LARGE_BODY_BYTES = 1 << 20  # such bodies never take every process

T = TypeVar("T")


@dataclass(eq=False)
class _Job:
    run: Callable[[], Any]
    caller: str
    is_large: bool
    due: float  # on the event loop's clock
    done: asyncio.Future[tuple[Any, Exception | None]]


class InputPool:
    """One process starts at once, and each other one when it is first needed. It runs on the router's event loop."""

    def __init__(self, processes: list[InputProcess]) -> None:
        self._idle = processes  # a stack, so that the others start only under load
        self._max_large_jobs = max(len(processes) - 1, 1)
        self._threads = ThreadPoolExecutor(len(processes), "input")
        self._waiting: set[_Job] = set()
        self._running: set[_Job] = set()
        self._idle[-1].start()

    async def run(self, job: Callable[[], T], num_bytes: int, caller: str) -> T:
        loop = asyncio.get_running_loop()
        due = loop.time() + num_bytes / _BYTES_PER_SECOND_OF_WAITING
        queued = _Job(job, caller, num_bytes > _LARGE_BODY_BYTES, due, loop.create_future())
        self._waiting.add(queued)
        self._start_jobs()
        try:
            result, error = await queued.done
            if error:
                raise error
            return result
        finally:
            self._waiting.discard(queued)
            error = None  # breaks its cycle with this frame, which holds the body
            del queued

    def _start_jobs(self) -> None:
        """A caller with fewer jobs running goes first."""
        while self._idle:
            takes_large = sum(job.is_large for job in self._running) < self._max_large_jobs
            candidates = [job for job in self._waiting if takes_large or not job.is_large]
            if not candidates:
                return
            callers = [job.caller for job in self._running]
            job = min(candidates, key=lambda each: (callers.count(each.caller), each.due))
            self._waiting.remove(job)
            self._running.add(job)
            process = self._idle.pop()
            outcome = asyncio.get_running_loop().run_in_executor(self._threads, process.run, job.run)
            outcome.add_done_callback(partial(self._on_done, job, process))

    def _on_done(self, job: _Job, process: InputProcess, outcome: asyncio.Future[Any]) -> None:
        self._running.remove(job)
        self._idle.append(process)
        if not job.done.cancelled():
            job.done.set_result((None, outcome.exception()) if outcome.exception() else outcome.result())  # type: ignore[arg-type]
        self._start_jobs()
