"""Runs a section of checks in processes of its own, since a fault on a GPU spoils the process that met it."""

import multiprocessing
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

Figures = dict[str, Any]
Check = tuple[str, Callable[[], Figures]]
Section = Callable[[], Iterator[Check]]
_PATIENCE_SECONDS = 300  # for any one check


class Finding(NamedTuple):
    name: str
    passed: bool
    figures: Figures
    seconds: float


def _fault(error: Exception) -> Figures:
    return {"error": f"{type(error).__name__}: {' '.join(str(error).split())[-600:]}"}


def _work(section: Section, pipe: Connection) -> None:
    import torch

    with torch.inference_mode():
        try:
            for name, check in section():
                pipe.send(name)
                began = time.monotonic()
                try:
                    passed, figures = True, check()
                except Exception as error:  # the rest go on
                    passed, figures = False, _fault(error)
                pipe.send(Finding(name, passed, figures, time.monotonic() - began))
        except Exception as error:
            pipe.send(Finding("setting up", False, _fault(error), 0.0))
    pipe.send(None)


def run_together(sections: list[Section]) -> Iterator[Finding]:
    context, running, processes = multiprocessing.get_context("spawn"), dict[Any, str](), []
    for section in sections:
        ours, theirs = context.Pipe(duplex=False)
        processes.append(context.Process(target=_work, args=(section, theirs), daemon=True))
        processes[-1].start()
        theirs.close()
        running[ours] = "setting up"
    try:
        while running:
            ready: list[Any] = wait(list(running), _PATIENCE_SECONDS)
            if not ready:
                yield from (Finding(name, False, {"error": "it hung"}, _PATIENCE_SECONDS) for name in running.values())
                return
            for pipe in ready:
                try:
                    message = pipe.recv()
                except EOFError:
                    message = None
                    yield Finding(running[pipe], False, {"error": "its process died"}, 0.0)
                if isinstance(message, Finding):
                    yield message
                elif message is None:
                    del running[pipe]
                else:
                    running[pipe] = message
    finally:
        for process in processes:
            process.kill()
            process.join()
