import socket
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from loadtests.server import free_port
from raydec import LLM, SamplingParams

# Bare GPU images have none of these. typer needs pydantic; import-linter keeps the engine from it.
WITHOUT_SERVER = (
    "import sys; absent = 'ray numba llvmlite opentelemetry fastapi zmq msgspec aiohttp prometheus_client'; "
    "sys.modules.update(dict.fromkeys(absent.split())); from raydec.cli.main import main; main()"
)


def raydec(*arguments, entry=("-m", "raydec")):
    return subprocess.run([sys.executable, *entry, *arguments], capture_output=True, text=True)


def assert_one_error(done, words):
    assert done.returncode == 1
    assert "Traceback" not in done.stderr
    assert done.stderr.splitlines()[-1].startswith("error: ")
    assert words in done.stderr.splitlines()[-1]


@pytest.mark.parametrize("entry", [("-m", "raydec"), ("-c", WITHOUT_SERVER)], ids=["whole", "engine only"])
def test_generate(tiny, entry):
    done = raydec("generate", tiny(), "hello", "--max-tokens", "8", "--drafter", tiny(), "--depth", "3", entry=entry)
    expected = LLM(tiny()).generate([{"role": "user", "content": "hello"}], SamplingParams(temperature=0, max_tokens=8))
    assert done.stdout == expected.text + "\n", done.stderr
    assert "5 of 5 drafts accepted" in done.stderr


def test_generate_to_an_ascii_terminal(tiny, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    done = raydec("generate", tiny(), "hello", "--max-tokens", "30")
    assert (done.returncode, "?" in done.stdout) == (0, True)


def test_a_port_in_use(tiny):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        assert_one_error(raydec("serve", tiny(), "--port", port), f"port {port}: address already in use")


def test_a_cluster_that_is_not_there(tiny):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        done = raydec("serve", tiny(), "--address", f"127.0.0.1:{unused.getsockname()[1]}", "--port", str(free_port()))
    assert_one_error(done, "Connection refused")


def test_the_version():
    declared = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]["version"]
    assert raydec("--version").stdout == f"raydec {declared}\n"


def test_a_bad_flag():
    assert_one_error(raydec("serve", "x", "--min-replicas", "3", "--max-replicas", "2"), "is below min_replicas")
    assert_one_error(raydec("generate", "x", "hi", "--temperature", "9"), "temperature: must be a number from 0 to 2")


def test_status_without_a_server():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        assert_one_error(raydec("status", "--url", f"127.0.0.1:{unused.getsockname()[1]}"), "no raydec server answers")
