"""Collects a load test's findings: prints each, saves them as JSON, and fails the run if a target is missed."""

import json
import platform
from pathlib import Path
from typing import Any, NoReturn

from raydec.engine.startup.machine import usable_cores

RESULTS_FOLDER = Path(__file__).with_name("results")


def _cpu_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    if cpuinfo.exists():
        for line in cpuinfo.read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()


def _round_floats(value: Any) -> Any:
    """Rounds every float in a JSON-like value to four significant digits."""
    return json.loads(json.dumps(value), parse_float=lambda text: float(f"{float(text):.4g}"))


class LoadTestReport:
    """The findings of one run, saved as results/NAME.json after each. A finding's label is its key in that file."""

    def __init__(self, name: str, method: str) -> None:
        self._name = name
        self._num_missed = 0
        self._findings: dict[str, Any] = {}
        self.note("method", method)
        self.note("machine", f"{usable_cores()} cores of {_cpu_name()}")

    def path(self, suffix: str) -> Path:
        """Returns where to save a file of this run, such as a chart."""
        RESULTS_FOLDER.mkdir(exist_ok=True)
        return RESULTS_FOLDER / f"{self._name}{suffix}"

    def note(self, label: str, value: Any) -> None:
        """Records a finding that has no target."""
        self._findings[label] = value
        print(f"{label}: {_round_floats(value)}", flush=True)
        self.path(".json").write_text(json.dumps(self._findings, indent=1) + "\n")

    def check(self, label: str, value: Any, met: bool) -> None:
        """Records a finding, and whether it met its target."""
        self.note(f"[{'met' if met else 'MISSED'}] {label}", value)
        if not met:
            self._num_missed += 1

    def at_least(self, label: str, value: float, minimum: float) -> None:
        self.check(f"{label} (at least {minimum:g})", value, value >= minimum)

    def at_most(self, label: str, value: float, maximum: float) -> None:
        self.check(f"{label} (at most {maximum:g})", value, value <= maximum)

    def finish(self) -> NoReturn:
        """Exits, with status 1 if any target was missed."""
        print(f"{self._num_missed} missed. Saved in {self.path('.json')}")
        raise SystemExit(1 if self._num_missed else 0)
