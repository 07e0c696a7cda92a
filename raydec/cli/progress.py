"""Reports progress on standard error, which leaves standard output for a command's result."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_REPEAT_SECONDS = 20  # between the progress lines of one phase of a long run
_LOAD_REPORTS = 4  # outside a terminal, loading is reported at each quarter
_PHASE_LABELS = {
    "place": "Waiting for Ray to place a replica",
    "import": "Starting the ranks",
    "compile": "Compiling kernels (cached after the first start)",
    "load": "Loading weights",
    "warm_up": "Warming up",
}


def print_status(message: str) -> None:
    """Prints a line on standard error."""
    print(message, file=sys.stderr, flush=True)


class ProgressPrinter:
    """A progress callback for a long run. It prints a line when the phase changes, and periodically within a phase.

    It is called with the fraction that is done and a description, whose text up to the first colon names the phase.
    """

    def __init__(self) -> None:
        self._phase = ""
        self._printed_at = 0.0

    def __call__(self, fraction: float, activity: str) -> None:
        phase = activity.partition(":")[0]
        if phase != self._phase or time.monotonic() - self._printed_at > _REPEAT_SECONDS:
            self._phase = phase
            self._printed_at = time.monotonic()
            print_status(f"{fraction:4.0%} {activity}")


@contextmanager
def start_up_display() -> Iterator[Callable[[str, float], None]]:
    """Shows an engine's start-up: as a progress bar in a terminal, and otherwise as one line for each change.

    Yields a callback that takes the start-up phase and the fraction of the weights that is loaded.
    """
    from rich.console import Console
    from rich.progress import Progress

    if sys.stderr.isatty():
        with Progress(console=Console(stderr=True), transient=True) as bar:
            task = bar.add_task("Starting", total=1)
            yield lambda phase, fraction: bar.update(task, description=_PHASE_LABELS[phase], completed=fraction)
        return
    printed: set[str] = set()

    def print_once(phase: str, fraction: float) -> None:
        line = _PHASE_LABELS[phase]
        if phase == "load":
            percent = int(fraction * _LOAD_REPORTS) * 100 // _LOAD_REPORTS
            line += f": {percent}%"
        if line not in printed:
            printed.add(line)
            print_status(line)

    yield print_once
