"""A scenario's findings: printed, saved as JSON, and summed up in its exit status."""

import json
import platform
from pathlib import Path
from typing import Any, NoReturn

from raydec.engine.startup.machine import usable_cores

RESULTS = Path(__file__).with_name("results")


def _cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    names = [line for line in info.read_text().splitlines() if line.startswith("model name")] if info.exists() else []
    return names[0].partition(":")[2].strip() if names else platform.machine()


class Report:
    def __init__(self, name: str, method: str) -> None:
        self._name, self._missed = name, list[str]()
        self._findings: dict[str, Any] = {}
        self.note("method", method)
        self.note("machine", f"{usable_cores()} cores of {_cpu_name()}")

    def path(self, suffix: str) -> Path:
        RESULTS.mkdir(exist_ok=True)
        return RESULTS / f"{self._name}{suffix}"

    def note(self, what: str, value: Any) -> None:
        self._findings[what] = value
        shown = json.loads(json.dumps(value), parse_float=lambda text: float(f"{float(text):.4g}"))
        print(f"{what}: {shown}", flush=True)
        self.path(".json").write_text(json.dumps(self._findings, indent=1) + "\n")

    def check(self, what: str, value: Any, holds: bool) -> None:
        self.note(f"[{'met' if holds else 'MISSED'}] {what}", value)
        self._missed += [what] * (not holds)

    def at_least(self, what: str, value: float, target: float) -> None:
        self.check(f"{what} (at least {target:g})", value, value >= target)

    def at_most(self, what: str, value: float, target: float) -> None:
        self.check(f"{what} (at most {target:g})", value, value <= target)

    def finish(self) -> NoReturn:
        print(f"{len(self._missed)} missed. Saved in {self.path('.json')}")
        raise SystemExit(bool(self._missed))
