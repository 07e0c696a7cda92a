"""Runs sections of checks and reports their findings.

Each section runs in its own process, because a CUDA fault leaves the process that hit it unusable.
"""

import multiprocessing
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

# The names of checks and the keys of their figures are public: they are written to the JSON report.
Figures = dict[str, Any]
Check = tuple[str, Callable[[], Figures]]  # a name, and a function that returns measurements or raises
Section = Callable[[], Iterator[Check]]  # must be picklable

_CHECK_TIMEOUT_SECONDS = 300  # if no process reports for this long, the running checks count as hung
_MAX_ERROR_CHARS = 600  # a longer error message is cut to its end
_SETUP = "setting up"  # the name of a finding about a section's own code, outside any check


class Finding(NamedTuple):
    """The result of one check. If it failed, `figures` has only the key "error"."""

    name: str
    passed: bool
    figures: Figures
    seconds: float


def _describe(error: Exception) -> Figures:
    one_line = " ".join(str(error).split())
    return {"error": f"{type(error).__name__}: {one_line[-_MAX_ERROR_CHARS:]}"}


def _run_check(name: str, check: Callable[[], Figures]) -> Finding:
    started = time.monotonic()
    try:
        figures = check()
        passed = True
    except Exception as error:  # one failure must not stop the later checks
        figures = _describe(error)
        passed = False
    return Finding(name, passed, figures, time.monotonic() - started)


def _run_section(section: Section, pipe: Connection) -> None:
    """Runs in a child process. It sends each check's name and then its Finding, and finally sends None."""
    import torch

    with torch.inference_mode():
        try:
            for name, check in section():
                pipe.send(name)
                pipe.send(_run_check(name, check))
        except Exception as error:
            pipe.send(Finding(_SETUP, passed=False, figures=_describe(error), seconds=0.0))
    pipe.send(None)


def run_in_parallel(sections: list[Section]) -> Iterator[Finding]:
    """Runs the sections at once, and yields findings as they arrive. A crash or a hang gives a failed finding."""
    context = multiprocessing.get_context("spawn")
    current_checks: dict[Any, str] = {}  # by the pipe of each process that is still running
    processes = []
    for section in sections:
        receiver, sender = context.Pipe(duplex=False)
        process = context.Process(target=_run_section, args=(section, sender), daemon=True)
        process.start()
        processes.append(process)
        sender.close()
        current_checks[receiver] = _SETUP
    try:
        while current_checks:
            ready: list[Any] = wait(list(current_checks), _CHECK_TIMEOUT_SECONDS)
            if not ready:
                for name in current_checks.values():
                    yield Finding(name, passed=False, figures={"error": "it hung"}, seconds=_CHECK_TIMEOUT_SECONDS)
                return
            for pipe in ready:
                try:
                    message = pipe.recv()
                except EOFError:
                    message = None
                    figures = {"error": "its process died"}
                    yield Finding(current_checks[pipe], passed=False, figures=figures, seconds=0.0)
                if isinstance(message, Finding):
                    yield message
                elif message is None:
                    del current_checks[pipe]
                else:
                    current_checks[pipe] = message
    finally:
        for process in processes:
            process.kill()
            process.join()
