"""One real server for the tests in this folder: an MoE with itself as its drafter actor, traced, behind a key."""

import pytest

from loadtests.collector import Collector
from loadtests.server import Server
from tests.clients import PROMPT_EXPORT, client_of


@pytest.fixture(scope="package")
def collector():
    with Collector() as running:
        yield running


@pytest.fixture(scope="package")
def rounds_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("rounds")


@pytest.fixture(scope="package")
def server(tiny, collector, rounds_folder):
    model = tiny(max_position_embeddings=32768)
    environment = collector.environment() | PROMPT_EXPORT | {"RAYDEC_API_KEY": "open-sesame"}
    flags = {"drafter": model, "depth": 4, "max_running": 4, "max_queue": 6, "record_rounds": rounds_folder}
    with Server(model, environment=environment, **flags) as running:
        yield running
        running.stop()
        assert (running.process.returncode, running.survivors) == (0, [])
        assert "Traceback" not in running.log()


@pytest.fixture
def client(server):
    return client_of(server)
