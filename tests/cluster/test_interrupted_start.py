"""A start that fails or is interrupted leaves no process behind."""

import os
import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from loadtests.server import free_port, wait_for

pytestmark = pytest.mark.slow


class Start:
    """Runs `raydec serve`. Its processes are known by their working directory, since an orphan has no other trace."""

    def __init__(self, model, folder):
        self._folder = folder
        command = [sys.executable, "-m", "raydec", "serve", model, "--port", str(free_port())]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        self.process = subprocess.Popen(
            command, cwd=folder, env=environment, stderr=subprocess.PIPE, text=True, start_new_session=True
        )

    def command_lines(self):
        lines = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.cwd() == str(self._folder):
                    lines.append(" ".join(process.cmdline()))
        return lines

    def finish(self):
        """Returns the command's standard error, once none of its processes is left."""
        _, errors = self.process.communicate(timeout=60)
        with suppress(TimeoutError):
            wait_for(lambda: not self.command_lines(), "every process to end", 20)
        assert self.command_lines() == []
        return errors


def test_a_bad_model_gives_one_error_line(tmp_path):
    start = Start("./nothing", tmp_path)
    assert start.finish() == "Checking ./nothing\nStarting Ray\nerror: there is no folder ./nothing\n"


@pytest.mark.parametrize("newest_process", ["fork_server.server", "raylet/raylet", "ray::Rank"])
def test_ctrl_c_stops_a_start_quietly(tiny, tmp_path, newest_process):
    start = Start(tiny(), tmp_path)
    wait_for(lambda: any(newest_process in line for line in start.command_lines()), newest_process)
    os.killpg(start.process.pid, signal.SIGINT)
    assert "Traceback" not in start.finish()
    assert start.process.returncode == 0


def test_the_workers_end_when_the_command_is_killed(tiny, tmp_path):
    start = Start(tiny(), tmp_path)
    wait_for(lambda: any("ray::DrafterActor" in line for line in start.command_lines()), "the last actor")
    start.process.kill()
    start.finish()
