"""Profiles a few of rank 0's steps with torch's profiler, which records Python's calls and any CUDA kernels."""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from raydec.cluster.transport.messages import Profile, TakeProfile


class StepProfiler:
    """The engine loop calls it until it returns a profile. That holds no call's arguments, and so no user's text."""

    def __init__(self, request: TakeProfile, on_gpu: bool) -> None:
        from torch.profiler import ProfilerActivity, profile

        activities = [ProfilerActivity.CPU, ProfilerActivity.CUDA] if on_gpu else [ProfilerActivity.CPU]
        self._profile = profile(activities=activities, with_stack=True)
        self._num_wanted = request.num_steps
        self._num_steps = 0
        self._wait_seconds = request.wait_seconds
        self._deadline = time.monotonic() + request.wait_seconds

    def run_step(self, step: Callable[[], None]) -> Profile | None:
        """Returns the profile after the last step."""
        if not self._num_steps:
            self._profile.start()
        self._num_steps += 1
        step()
        return self._finish() if self._num_steps == self._num_wanted else None

    def on_idle(self) -> Profile | None:
        if self._num_steps:
            return self._finish()
        if time.monotonic() > self._deadline:
            return Profile(b"", f"the replica ran no step in {self._wait_seconds:g} s; send it a request meanwhile")
        return None

    def _finish(self) -> Profile:
        self._profile.stop()
        try:
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder) / "trace.json.gz"
                self._profile.export_chrome_trace(str(path))
                return Profile(path.read_bytes())
        except (OSError, RuntimeError) as error:  # a full disk must not cost the replica
            return Profile(b"", f"the profile could not be written: {error}")
