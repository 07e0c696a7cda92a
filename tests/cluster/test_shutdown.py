"""How `raydec serve` ends, with a stream running."""

import signal
import urllib.error

import openai
import psutil
import pytest

from loadtests.server import Server, wait_for
from tests.clients import client_of

pytestmark = pytest.mark.slow


def open_stream(server, max_tokens):
    stream = client_of(server).completions.create(
        model=server.model, prompt="a", max_tokens=max_tokens, stream=True, extra_body={"ignore_eos": True}
    )
    next(stream)
    return stream


def is_healthy(server):
    try:
        return bool(server.get("/health"))
    except urllib.error.HTTPError:
        return False


def wait_until_gone(processes):
    def is_running(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    wait_for(lambda: not any(map(is_running, processes)), "every process to end", 20)


@pytest.fixture
def model(tiny):
    return tiny(max_position_embeddings=1 << 18)


def test_sigterm_lets_running_requests_finish_and_refuses_new_ones(model):
    with Server(model, drafter="none", routers=2, drain_seconds=600) as server:
        processes = server.processes()
        (rank,) = server.replicas()[0]["ranks"]
        stream = open_stream(server, 1500)
        server.signal(rank["pid"], signal.SIGSTOP)  # so that the stream is sure to outlast the checks
        server.process.terminate()
        wait_for(lambda: not any(is_healthy(server) for _ in range(8)), "both routers to drain")
        with pytest.raises(openai.InternalServerError, match="shutting down"):
            open_stream(server, 1)
        server.signal(rank["pid"], signal.SIGCONT)
        assert list(stream)[-1].choices[0].finish_reason == "length"
        assert server.process.wait(60) == 0
        wait_until_gone(processes)


@pytest.mark.parametrize(
    ("signals", "drain_seconds"),
    [([signal.SIGTERM, signal.SIGTERM], 600), ([signal.SIGINT], 600), ([signal.SIGTERM], 1)],
    ids=["a second signal", "Ctrl-C", "the drain's end"],
)
def test_a_stream_that_is_cut_short_gets_an_error_event(model, signals, drain_seconds):
    with Server(model, drafter="none", drain_seconds=drain_seconds) as server:
        stream = open_stream(server, 200_000)
        for index, number in enumerate(signals):
            if index:
                wait_for(lambda: not is_healthy(server), "the drain to start")
            server.process.send_signal(number)
        with pytest.raises(openai.APIError, match="the server is shutting down"):
            list(stream)
        assert server.process.wait(60) == 0


def test_a_killed_server_leaves_no_process(model):
    with Server(model, tp=2) as server:
        open_stream(server, 200_000)
        processes = server.processes()
        (rank, _) = server.replicas()[0]["ranks"]
        server.signal(rank["pid"], signal.SIGSTOP)  # even one that can't notice
        server.process.kill()
        wait_until_gone(processes)
