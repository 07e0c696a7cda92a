"""The commands' output and errors. Those that need a running cluster are in tests/cluster."""

import json
import socket
import subprocess
import sys
import threading
import tomllib
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from loadtests.server import free_port
from raydec import LLM, SamplingParams
from raydec.cli.main import app

# Runs the command line as on a bare GPU image, which has none of the server's libraries. pydantic stays because typer
# needs it, and import-linter checks that the engine doesn't.
WITHOUT_SERVER_LIBRARIES = (
    "import sys; absent = 'ray numba llvmlite opentelemetry fastapi zmq msgspec aiohttp prometheus_client'; "
    "sys.modules.update(dict.fromkeys(absent.split())); from raydec.cli.main import main; main()"
)


def run_in_subprocess(*arguments, entry=("-m", "raydec")):
    return subprocess.run([sys.executable, *entry, *arguments], capture_output=True, text=True)


def run_in_process(*arguments):
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def assert_fails_with_one_line(result, phrase):
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    last_line = result.stderr.splitlines()[-1]
    assert last_line.startswith("error: ")
    assert phrase in last_line


def assert_generate_matches_the_python_api(run, model):
    result = run("generate", model, "hello", "--max-tokens", "8", "--drafter", model, "--depth", "3")
    expected = LLM(model).generate([{"role": "user", "content": "hello"}], SamplingParams(temperature=0, max_tokens=8))
    assert result.stdout == expected.text + "\n", result.stderr
    assert "5 of 5 drafts accepted" in result.stderr


def test_generate_prints_the_answer_and_its_acceptance(tiny):
    assert_generate_matches_the_python_api(run_in_process, tiny())


@pytest.mark.slow
@pytest.mark.parametrize("entry", [("-m", "raydec"), ("-c", WITHOUT_SERVER_LIBRARIES)], ids=["full", "engine only"])
def test_generate_in_a_fresh_process(tiny, entry):
    assert_generate_matches_the_python_api(lambda *arguments: run_in_subprocess(*arguments, entry=entry), tiny())


@pytest.mark.slow
def test_generate_replaces_characters_that_the_terminal_cannot_encode(tiny, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    result = run_in_subprocess("generate", tiny(), "hello", "--max-tokens", "30")
    assert result.returncode == 0
    assert "?" in result.stdout


def test_fetch_prints_where_the_weights_are(tiny):
    assert run_in_process("fetch", tiny()).stdout.endswith(f" GB in {tiny()}\n")


def test_serve_refuses_a_port_that_is_in_use(tiny):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        result = run_in_subprocess("serve", tiny(), "--port", port)
    assert_fails_with_one_line(result, f"port {port}: address already in use")


@pytest.mark.slow
def test_serve_reports_a_cluster_that_it_cannot_reach(tiny):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        result = run_in_subprocess("serve", tiny(), "--address", address, "--port", str(free_port()))
    assert_fails_with_one_line(result, "Connection refused")


@pytest.mark.slow
def test_version_matches_pyproject():
    declared = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]["version"]
    assert run_in_subprocess("--version").stdout == f"raydec {declared}\n"


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        pytest.param("serve x --min-replicas 3 --max-replicas 2", "is below min_replicas", marks=pytest.mark.slow),
        ("generate x hi --temperature 9", "temperature: must be a number from 0 to 2"),
    ],
)
def test_a_bad_flag_gives_one_error_line(arguments, phrase):
    assert_fails_with_one_line(run_in_subprocess(*arguments.split()), phrase)


def test_every_flag_and_argument_has_help():
    commands = typer.main.get_command(app).commands
    assert [(name, each.name) for name, command in commands.items() for each in command.params if not each.help] == []


@pytest.mark.slow
def test_status_reports_a_server_that_it_cannot_reach():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        result = run_in_subprocess("status", "--url", f"127.0.0.1:{unused.getsockname()[1]}")
    assert_fails_with_one_line(result, "no raydec server answers")


def test_status_shows_each_replica_in_a_table():
    ranks = [{"pid": 4321, "node": "node-a"}]
    replica = {"id": "r1", "state": "starting", "phase": "load", "running": 0, "waiting": 0, "drafters": []}
    body = json.dumps({"model": "org/name", "queued": 7, "replicas": [replica | {"ranks": ranks}]}).encode()

    class StatusRoute(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.path == "/status" else 404)
            self.end_headers()
            self.wfile.write(body)

    with HTTPServer(("127.0.0.1", 0), StatusRoute) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        table = run_in_process("status", "--url", f"127.0.0.1:{server.server_port}/v1").stdout
    for text in ("org/name", "starting (load)", "4321 on node-a", "7 queued"):
        assert text in table
