"""One real server, which all of the tests in this folder share. It is the only one in the everyday suite.

It serves a tiny MoE behind an API key, with tracing on. The drafter actor runs the same model, so every draft is
accepted and tests can predict the counts.
"""

import pytest

from loadtests.collector import Collector
from loadtests.server import Server
from tests.clients import FAST_SPAN_EXPORT, client_of


@pytest.fixture(scope="package")
def collector():
    with Collector() as running:
        yield running


@pytest.fixture(scope="package")
def rounds_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("rounds")


@pytest.fixture(scope="package")
def keys_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("keys") / "keys.yaml"
    path.write_text("keys:\n")
    return path


@pytest.fixture(scope="package")
def server(tiny, collector, rounds_folder, keys_file):
    model = tiny(max_position_embeddings=32768)
    environment = collector.environment() | FAST_SPAN_EXPORT | {"RAYDEC_API_KEY": "open-sesame"}
    environment["OTEL_PROPAGATORS"] = "tracecontext, b3multi"
    flags = {"drafter": model, "depth": 4, "max_running": 4, "max_queue": 6, "record_rounds": rounds_folder}
    with Server(model, environment=environment, api_keys_file=keys_file, **flags) as running:
        yield running
        running.stop()
        assert running.process.returncode == 0
        assert running.survivors == []
        assert "Traceback" not in running.log()


@pytest.fixture
def client(server):
    return client_of(server)
