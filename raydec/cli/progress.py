"""Shows start-up on standard error: a bar in a terminal, and a line for each change elsewhere."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_LINE_SECONDS = 20
_LABELS = {
    "place": "Waiting for Ray to place a replica",
    "import": "Starting the ranks",
    "compile": "Compiling kernels (cached after the first start)",
    "load": "Loading weights",
    "warm_up": "Warming up",
}


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


class TimedLines:
    """Says how far a long run has come: when its phase changes, and otherwise now and then."""

    def __init__(self) -> None:
        self._phase, self._said_at = "", 0.0

    def __call__(self, share: float, doing: str) -> None:
        if (phase := doing.partition(":")[0]) != self._phase or time.monotonic() - self._said_at > _LINE_SECONDS:
            self._phase, self._said_at = phase, time.monotonic()
            say(f"{share:4.0%} {doing}")


@contextmanager
def start_up_display() -> Iterator[Callable[[str, float], None]]:
    """Yields a function of the phase and the share of weights loaded."""
    from rich.console import Console
    from rich.progress import Progress

    if sys.stderr.isatty():
        with Progress(console=Console(stderr=True), transient=True) as bar:
            task = bar.add_task("Starting", total=1)
            yield lambda phase, share: bar.update(task, description=_LABELS[phase], completed=share)
        return
    shown: set[str] = set()

    def show(phase: str, share: float) -> None:
        line = _LABELS[phase] + (f": {int(share * 4) * 25}%" if phase == "load" else "")
        if line not in shown:
            shown.add(line)
            say(line)

    yield show
