"""One request's time in an engine, in a bounded number of windows. Traces are drawn from this."""

from dataclasses import dataclass, field

MAX_WINDOWS = 8


@dataclass
class DecodeWindow:
    """Consecutive decode steps. Times are seconds since the epoch."""

    start: float
    end: float
    steps: int = 1
    draft_seconds: float = 0.0
    proposed: int = 0
    drafted: int = 0
    accepted: int = 0
    max_depth: int = 0

    def absorb(self, later: "DecodeWindow") -> "DecodeWindow":
        self.end, self.max_depth = later.end, max(self.max_depth, later.max_depth)
        self.steps += later.steps
        self.draft_seconds += later.draft_seconds
        self.proposed += later.proposed
        self.drafted += later.drafted
        self.accepted += later.accepted
        return self


@dataclass
class Timeline:
    arrived: float
    started: float | None = None  # its first prefill chunk
    prefilled: float | None = None
    prefill_tokens: int = 0  # computed, those after a preemption too
    windows: list[DecodeWindow] = field(default_factory=list)
    window_steps: int = 1

    def add(self, step: DecodeWindow) -> None:
        if self.windows and self.windows[-1].steps < self.window_steps:
            self.windows[-1].absorb(step)
            return
        if len(self.windows) == MAX_WINDOWS:
            self.windows = [
                first.absorb(second) for first, second in zip(self.windows[::2], self.windows[1::2], strict=True)
            ]
            self.window_steps *= 2
        self.windows.append(step)
