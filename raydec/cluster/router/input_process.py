"""A process that parses, tokenises and checks grammars for one router. The two exchange pickles over its own pipes.

A thread wouldn't do: a large body holds the GIL for seconds, its memory stays with the process, and a runaway grammar
can't be stopped.
"""

import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any

import psutil

from raydec.cluster.fork_server import launcher
from raydec.cluster.process_tuning import freeze_heap, return_free_memory
from raydec.engine.startup.machine import child_environment
from raydec.inputs.processor import InputProcessor

_NICENESS = 10  # where it shares cores with a rank, it gets about a tenth of one
_MAX_GROWTH_BYTES = 64 << 20  # a process that keeps more than this after a job is replaced
_THREAD_EXIT_SECONDS = 0.5


def _send(value: Any, pipe: IO[bytes], processor: InputProcessor | None) -> None:
    """Each side has its own input processor and tokenizer, so those are sent by name."""
    names = {id(processor): "processor", id(processor.tokenizer): "tokenizer"} if processor else {}

    class Pickler(pickle.Pickler):
        def persistent_id(self, item: Any) -> str | None:
            return names.get(id(item))

    Pickler(pipe, pickle.HIGHEST_PROTOCOL).dump(value)
    pipe.flush()


def _receive(pipe: IO[bytes], processor: InputProcessor) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, name: str) -> Any:
            return processor if name == "processor" else processor.tokenizer

    return Unpickler(pipe).load()


class InputProcess:
    """The router's end. Its methods block, and only one thread may use it at a time."""

    def __init__(self, processor: InputProcessor, build: Callable[[], InputProcessor]) -> None:
        """`build` is pickled, and makes the process's own copy of `processor`."""
        self._processor = processor
        self._build = build
        self._child: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        if self._child:
            return
        forked = [launcher.__file__] if launcher.SOCKET_VARIABLE in os.environ else []
        command = [sys.executable, "-P", *forked, __file__]
        pipe = subprocess.PIPE
        self._child = subprocess.Popen(command, env=child_environment(), stdin=pipe, stdout=pipe)
        assert self._child.stdin
        _send(self._build, self._child.stdin, None)

    def run(self, job: Callable[[], Any]) -> tuple[Any, Exception | None]:
        """Returns the job's result or its exception. If the process dies, a second one gets the job."""
        for _ in range(2):
            try:
                return self._exchange(job)
            except (OSError, EOFError, pickle.UnpicklingError):
                self.stop()
        return None, RuntimeError("two input processes died on one request")

    def _exchange(self, job: Callable[[], Any]) -> tuple[Any, Exception | None]:
        self.start()
        assert self._child and self._child.stdin and self._child.stdout
        _send(job, self._child.stdin, self._processor)
        result, error, is_leaving = _receive(self._child.stdout, self._processor)
        if is_leaving:
            self.stop()
            self.start()
        return result, error

    def stop(self) -> None:
        """The process exits when its input closes, as it does if the router is killed."""
        if self._child:
            with suppress(OSError), self._child:
                self._child.kill()
            self._child = None


def _run_job(requests: IO[bytes], processor: InputProcessor) -> tuple[Any, Exception | None]:
    job = _receive(requests, processor)
    try:
        return job(), None
    except Exception as error:
        error.__context__ = None  # like the traceback, it would keep the body alive
        return None, error.with_traceback(None)


def _should_leave(initial_bytes: int) -> bool:
    """A thread that is still running is compiling a grammar that has timed out."""
    others = [thread for thread in threading.enumerate() if thread is not threading.main_thread()]
    for thread in others:
        thread.join(_THREAD_EXIT_SECONDS)
    if any(thread.is_alive() for thread in others):
        return True
    process = psutil.Process()
    if process.memory_info().rss - initial_bytes > _MAX_GROWTH_BYTES // 2:
        return_free_memory()
    return bool(process.memory_info().rss - initial_bytes > _MAX_GROWTH_BYTES)


def _main() -> None:
    os.nice(_NICENESS)
    requests = sys.stdin.buffer
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # whatever a library prints must not reach the pipe
    with suppress(EOFError, BrokenPipeError):
        processor = pickle.load(requests)()
        processor.tokenizer.warm_up()
        freeze_heap()
        initial_bytes = psutil.Process().memory_info().rss
        is_leaving = False
        while not is_leaving:
            result, error = _run_job(requests, processor)
            is_leaving = _should_leave(initial_bytes)
            _send((result, error, is_leaving), replies, processor)
            del result, error
    os._exit(0)


if __name__ == "__main__":
    _main()
