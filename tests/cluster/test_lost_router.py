"""Loses a router, the proxy and Serve's controller under streams, and the storage under a replica that is starting."""

import json
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import openai
import pytest

from loadtests.server import Server, free_port, wait_for
from raydec.client import ResumingTransport
from raydec.core.settings import ServeSettings
from tests.clients import client_of, merge_completion_chunks

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning:ray")]

REQUEST = {"prompt": "abc", "n": 2, "seed": 9, "max_tokens": 2500, "logprobs": 0, "extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    model = shutil.copytree(tiny(max_position_embeddings=32768), tmp_path_factory.mktemp("lost") / "model")
    with Server(str(model), routers=2, min_replicas=2, drafter="none") as running:
        yield running
    assert running.survivors == []


def stream(server, **changes):
    client = client_of(server, http_client=openai.DefaultHttpxClient(transport=ResumingTransport()))
    return client.completions.create(model=server.model, stream=True, **REQUEST | changes)


@pytest.fixture(scope="module")
def reference(server):
    return merge_completion_chunks(stream(server))


def routers(server):
    return {process.pid for role, process in server.roles().items() if role.startswith("router")}


def wait_until_healthy(server):
    """The proxy chooses a router at random, so this asks often enough to reach both."""

    def is_healthy():
        with suppress(OSError):
            return len(routers(server)) == 2 and all(server.get("/health") for _ in range(12))

    wait_for(is_healthy, "two healthy routers")


def test_with_two_routers_the_death_of_one_refuses_no_request(server):
    wait_until_healthy(server)
    expected = merge_completion_chunks(stream(server, max_tokens=4))
    server.signal(min(routers(server)))
    plain = client_of(server)  # it neither resumes nor retries

    def ask(_):
        return merge_completion_chunks(
            plain.completions.create(model=server.model, stream=True, **REQUEST | {"max_tokens": 4})
        )

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(ask, range(40))) == [expected] * 40


@pytest.mark.parametrize("victim", ["router", "proxy", "controller"])
def test_a_stream_resumes_with_the_same_tokens(server, reference, victim):
    wait_until_healthy(server)
    chunks = stream(server)
    received = [next(chunks) for _ in range(4)]
    for role, process in server.roles().items():
        if role.startswith(victim):
            server.signal(process.pid)
    assert merge_completion_chunks([*received, *chunks]) == reference


@contextmanager
def unreadable(path):
    """Puts a folder in a file's place, which fails a read as a broken mount does."""
    kept = path.rename(path.with_suffix(".kept"))
    path.mkdir()
    yield
    path.rmdir()
    kept.rename(path)


def test_a_load_is_retried_and_meanwhile_a_new_router_is_ready_with_the_other_replica(server):
    wait_until_healthy(server)
    lost, _ = wait_for(lambda: len(ready := server.replicas("ready")) == 2 and ready, "two replicas")
    with unreadable(Path(server.model) / "model.safetensors"):
        server.signal(lost["ranks"][0]["pid"])
        old_routers = routers(server)
        for pid in old_routers:
            server.signal(pid)
        wait_for(lambda: len(routers(server) - old_routers) == 2, "new routers")
        wait_until_healthy(server)
        wait_for(lambda: len(server.events("start_retried")) >= 2, "two failed loads")
        (starting,) = server.replicas("starting")
        assert "model.safetensors" in starting["problem"]
    wait_for(lambda: starting["id"] in {each["id"] for each in server.replicas("ready")}, "the same replica to load")
    assert Counter(each["replica"] for each in server.events("start_retried")).keys() == {starting["id"]}
    assert not any("problem" in each for each in json.loads(server.get("/status"))["replicas"])


def test_a_deployment_starts_with_the_replicas_of_the_one_that_it_replaces(server):
    from raydec.cluster.previous_deployment import initial_replicas

    def starts_with(url, **settings):
        return initial_replicas(ServeSettings(model="any", previous_deployment=url, **settings))

    wait_until_healthy(server)
    assert starts_with(server.url + "/v1", max_replicas=8) == 2
    assert starts_with(server.url, max_replicas=1) == 1
    assert starts_with(server.url, min_replicas=3) == 3
    assert starts_with(f"http://127.0.0.1:{free_port()}", min_replicas=0, max_replicas=8) == 1
