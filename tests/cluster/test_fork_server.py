"""The fork server and its launcher, on small scripts. No cluster starts."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from loadtests.server import wait_for
from raydec.cluster.fork_server import launcher
from raydec.cluster.fork_server.session import running_fork_server

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="there is a fork server only on Linux")

PRELOADED = "colorsys"  # a small module that nothing else imports
DESCRIBE_ITSELF = f"""
import json, os, signal, sys
print(json.dumps({{
    "preloaded": {PRELOADED!r} in sys.modules,
    "name": __name__,
    "arguments": sys.argv[1:],
    "input": sys.stdin.read(),
    "cwd": os.getcwd(),
    "greeting": os.environ.get("GREETING"),
    "waits_for_children": signal.getsignal(signal.SIGCHLD) == signal.SIG_DFL,
    "leads_its_group": os.getpgrp() == os.getpid(),
}}))
print("on standard error", file=sys.stderr)
"""
PRINT_PID_AND_WAIT = "import os, signal; print(os.getpid(), flush=True); signal.pause()"


@pytest.fixture(autouse=True)
def restore_the_environment(monkeypatch):
    for name in (launcher.SOCKET_VARIABLE, launcher.SECRET_VARIABLE):
        monkeypatch.setenv(name, "")


@pytest.fixture
def command_for(tmp_path):
    """A function that returns the command which runs a program through a running fork server."""
    with running_fork_server(["no_such_module", PRELOADED]) as arguments:

        def command(program):
            (tmp_path / "script.py").write_text(program)
            return [sys.executable, *arguments, str(tmp_path / "script.py")]

        yield command


def describe(command, **options):
    done = subprocess.run(command, input="typed", capture_output=True, text=True, check=True, **options)
    assert done.stderr == "on standard error\n"
    return json.loads(done.stdout)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def fork_server_of(parent):
    return wait_for(lambda: [each for each in parent.children() if PRELOADED in each.cmdline()], "the fork server")[0]


def test_a_script_runs_as_if_launched_but_with_the_modules_imported(command_for, tmp_path):
    greeting = "h\udce9llo" * 20_000  # not UTF-8, and longer than one read
    environment = os.environ | {"GREETING": greeting}
    assert describe([*command_for(DESCRIBE_ITSELF), "--flag", "a b"], cwd=tmp_path, env=environment) == {
        "preloaded": True,
        "name": "__main__",
        "arguments": ["--flag", "a b"],
        "input": "typed",
        "cwd": str(tmp_path),
        "greeting": greeting,
        "waits_for_children": True,
        "leads_its_group": True,
    }


def test_a_launcher_without_the_secret_gets_no_fork(command_for):
    environment = os.environ | {launcher.SECRET_VARIABLE: "wrong"}
    assert not describe(command_for(DESCRIBE_ITSELF), env=environment)["preloaded"]


def test_a_script_still_runs_after_the_server_has_died(command_for):
    server = fork_server_of(psutil.Process())
    server.kill()
    wait_for(lambda: is_gone(server), "the server to die")
    assert not describe(command_for(DESCRIBE_ITSELF))["preloaded"]


def test_a_launcher_lives_as_long_as_its_child_which_leaves_no_zombie(command_for):
    with subprocess.Popen(command_for(PRINT_PID_AND_WAIT), stdout=subprocess.PIPE) as running:
        child = int(running.stdout.readline())
        assert child != running.pid
        describe(command_for(DESCRIBE_ITSELF))  # a sibling comes and goes
        assert running.poll() is None
        os.kill(child, signal.SIGKILL)
        assert running.wait(30) == 0
    wait_for(lambda: not psutil.pid_exists(child), "the child to be reaped", 30)


def test_leaving_the_block_ends_the_server_and_its_children_and_removes_the_socket(tmp_path):
    (tmp_path / "script.py").write_text(PRINT_PID_AND_WAIT)
    with running_fork_server([PRELOADED]) as arguments:
        running = subprocess.Popen([sys.executable, *arguments, tmp_path / "script.py"], stdout=subprocess.PIPE)
        child = psutil.Process(int(running.stdout.readline()))
        server = child.parent()
    running.communicate(timeout=30)
    wait_for(lambda: is_gone(server) and is_gone(child), "both to end", 30)
    assert not os.path.exists(os.environ[launcher.SOCKET_VARIABLE])


def test_leaving_the_block_ends_an_orphan_but_not_a_process_from_before():
    wait = [sys.executable, "-c", "import signal; signal.pause()"]
    with subprocess.Popen(wait) as earlier:
        with running_fork_server([PRELOADED]):
            start_one = f"import subprocess; print(subprocess.Popen({wait}, stdout=subprocess.DEVNULL).pid)"
            orphan = psutil.Process(int(subprocess.check_output([sys.executable, "-c", start_one])))
        survived = earlier.poll() is None
        earlier.kill()
    wait_for(lambda: is_gone(orphan), "the orphan to end", 30)
    assert survived


def test_the_server_ends_when_its_parent_is_killed(tmp_path):
    program = (
        "from raydec.cluster.fork_server.session import running_fork_server\n"
        f"with running_fork_server([{PRELOADED!r}]): input()"
    )
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE, env=environment) as parent:
        server = fork_server_of(psutil.Process(parent.pid))
        parent.kill()
    wait_for(lambda: is_gone(server), "the server to end", 30)


def test_a_temporary_folder_too_deep_for_a_socket_means_no_server(tmp_path, monkeypatch):
    deep = tmp_path / ("a" * 120)
    deep.mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(deep))
    with running_fork_server([PRELOADED]) as arguments:
        assert arguments == []


def test_the_command_imports_nothing_slow_before_it_starts_the_server():
    program = (
        "import sys, raydec.cli.main, raydec.cluster.fork_server.session\n"
        "print(*{'torch', 'transformers', 'ray', 'numpy', 'fastapi'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "\n"


CHECK_THE_WORKERS_MODULES = """
import importlib, os, threading, torch
from unittest.mock import patch
from raydec.cluster.fork_server.session import WORKER_MODULES

with patch("torch.cuda.is_available") as is_available, patch("torch.cuda._lazy_init") as initialise:
    for module in WORKER_MODULES:
        importlib.import_module(module)
assert not is_available.called and not initialise.called, "a fork could not use CUDA"
assert threading.active_count() == 1, "a fork would lose a thread"

import ray
for _ in range(2):
    if os.fork() == 0:
        print(ray.PlacementGroupID.of(ray.JobID.from_int(1)).hex(), flush=True)
        os._exit(0)
    os.wait()
"""


@pytest.mark.slow
def test_the_workers_modules_all_exist_and_are_safe_to_fork_after():
    random_ids = subprocess.check_output([sys.executable, "-c", CHECK_THE_WORKERS_MODULES], text=True).split()
    assert len(set(random_ids)) == 2
