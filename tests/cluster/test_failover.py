"""Failover on real actors: killing or freezing a rank, a replica or a drafter never changes a stream's tokens."""

import gzip
import json
import signal
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from playwright.sync_api import expect
from typer.testing import CliRunner

from loadtests.collector import Collector
from loadtests.server import Server, wait_for
from raydec.cli.main import app
from raydec.core.errors import SetupError
from tests.clients import FAST_SPAN_EXPORT, client_of, merge_completion_chunks, new_trace
from tests.pages import open_page

pytestmark = pytest.mark.slow

REQUEST = {"prompt": "abc", "n": 2, "seed": 9, "max_tokens": 2500, "logprobs": 0, "frequency_penalty": 0.01}


@pytest.fixture(scope="module")
def collector():
    with Collector() as running:
        yield running


@pytest.fixture(scope="module")
def server(tiny, collector):
    model = tiny(max_position_embeddings=32768)
    environment = collector.environment("grpc") | FAST_SPAN_EXPORT | {"RAYDEC_ADMIN_KEY": "root"}
    with Server(model, environment=environment, drafter=model, depth=3, min_replicas=2, drain_seconds=1) as running:
        yield running
    assert running.survivors == []


def stream(server, headers=None, **changes):
    options = {"stream_options": {"include_usage": True}, "extra_body": {"ignore_eos": True}, "extra_headers": headers}
    return client_of(server).completions.create(model=server.model, stream=True, **options, **REQUEST | changes)


def wait_for_both_replicas(server):
    """Waits until the server has recovered from the previous test."""

    def num_complete():
        return len([replica for replica in server.replicas("ready") if replica["drafters"]])

    wait_for(lambda: num_complete() == 2, "two replicas with their drafters")


@pytest.fixture(scope="module")
def reference(server):
    """The output of REQUEST when nothing fails."""
    return merge_completion_chunks(stream(server))


def test_a_poison_request_fails_once_its_retries_are_spent(server):
    """This must run first: the later tests kill replicas for no reason, and each such death allows one more retry."""
    wait_for_both_replicas(server)
    with ThreadPoolExecutor(1) as thread:
        poison = thread.submit(lambda: list(stream(server, prompt=[9] * 32000, n=1, max_tokens=5)))
        killed = set()

        def kill_its_replica():
            for replica in server.replicas("ready"):
                if replica["running"] + replica["waiting"]:
                    killed.add(replica["id"])
                    server.signal(replica["ranks"][0]["pid"])
            return poison.done()

        wait_for(kill_its_replica, "the request to fail", 300)
    with pytest.raises(openai.APIError, match="4 replicas failed while serving this request"):
        poison.result()
    assert len(killed) == 4
    assert not server.events("drafter_lost")  # a drafter that only lost its rank 0 isn't reported as lost
    assert len(merge_completion_chunks(stream(server, max_tokens=5))) == 2


@pytest.mark.parametrize(
    ("victim", "signal_number", "on_every_replica"),
    [
        ("rank", signal.SIGKILL, True),
        ("replica", signal.SIGKILL, False),
        ("rank", signal.SIGSTOP, False),
        ("replica", signal.SIGSTOP, False),
    ],
    ids=["every rank dies", "a replica dies", "a rank hangs", "a replica hangs"],
)
def test_a_stream_resumes_with_the_same_tokens(server, collector, reference, victim, signal_number, on_every_replica):
    wait_for_both_replicas(server)
    replicas = server.replicas("ready")
    trace_id, headers = new_trace()
    chunks = stream(server, headers)  # the two choices go to different replicas
    received = [next(chunks) for _ in range(4)]
    for replica in replicas if on_every_replica else replicas[:1]:
        process = replica if victim == "replica" else replica["ranks"][0]
        server.signal(process["pid"], signal_number)
    assert merge_completion_chunks([*received, *chunks]) == reference

    def failover_spans():
        return [span for span in collector.trace(trace_id) if span.name == "failover"]

    # Tokens bypass the replica actor, so the ranks of a frozen one may finish the stream with no failover.
    if (victim, signal_number) != ("replica", signal.SIGSTOP):
        spans = wait_for(failover_spans, "a failover span", 20)
        assert replicas[0]["id"] in {span.attributes["raydec.lost_replica"] for span in spans}
    wait_for(lambda: replicas[0]["id"] not in {replica["id"] for replica in server.replicas("ready")}, "its removal")


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGSTOP], ids=["dies", "hangs"])
def test_a_lost_drafter_costs_no_token_and_is_restarted(server, reference, signal_number):
    wait_for_both_replicas(server)
    replicas = server.replicas("ready")
    failovers_before = server.metric("failovers_total")
    chunks = stream(server)
    received = [next(chunks) for _ in range(4)]
    victims = {replica["drafters"][0]["pid"] for replica in replicas}
    for pid in victims:
        server.signal(pid, signal_number)
    assert merge_completion_chunks([*received, *chunks]) == reference

    def replaced():
        drafters = {drafter["pid"] for replica in server.replicas("ready") for drafter in replica["drafters"]}
        return len(drafters - victims) == 2 and server.metric("drafter_up") == 2

    wait_for(replaced, "new drafters")
    assert list(stream(server, max_tokens=41))[-1].speculation["acceptance_length"] > 3
    assert [replica["ranks"] for replica in server.replicas()] == [replica["ranks"] for replica in replicas]
    assert server.metric("failovers_total") == failovers_before


def test_a_request_goes_to_the_replica_that_has_its_prefix_cached(server):
    wait_for_both_replicas(server)
    prompts = [[token] * 200 for token in (5, 6)]
    list(stream(server, prompt=prompts, n=1, max_tokens=1))  # one to each replica
    for prompt in prompts * 2:
        usage = list(stream(server, prompt=[*prompt, 7], n=1, max_tokens=1))[-1].usage
        assert usage.prompt_tokens_details.cached_tokens == 192


def operate(server, *words, key="root"):
    arguments = ["replica", *map(str, words), f"--url={server.url}", f"--admin-key={key}"]
    return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout


def test_a_profile_shows_steps_and_kernels_but_no_text(server, tmp_path):
    wait_for_both_replicas(server)
    path = tmp_path / "profile.json.gz"
    with pytest.raises(SetupError, match=r"ran no step in 0\.1 s"):
        operate(server, "profile", "--wait=0.1", f"--output={path}")
    with pytest.raises(SetupError, match="steps"):
        operate(server, "profile", "--steps=101", f"--output={path}")
    with stream(server, prompt="a private matter", max_tokens=30000):
        operate(server, "profile", "--steps=3", f"--output={path}")
    text = gzip.decompress(path.read_bytes()).decode()
    spans = [event for event in json.loads(text)["traceEvents"] if event["ph"] == "X"]
    assert all(span.keys() >= {"name", "ts", "dur", "pid", "tid"} for span in spans)
    assert sum("engine_loop.py" in span["name"] and span["name"].endswith(": _step") for span in spans) == 3
    assert any("raydec_kernels" in span["name"] for span in spans)
    assert "private matter" not in text


def test_a_drained_replica_is_replaced_and_the_console_shows_it(server, reference, browser):
    wait_for_both_replicas(server)
    drained, kept = server.replicas("ready")
    with pytest.raises(SetupError, match="admin key"):
        operate(server, "drain", drained["id"], key="guess")
    with pytest.raises(SetupError, match=f"these exist: .*{kept['id']}"):
        operate(server, "drain", "nobody")
    num_lost = len(server.events("replica_lost"))
    with open_page(browser, server.url + "/") as page:
        expect(page.locator("#live-replicas")).to_have_text("2")
        chunks = stream(server)
        received = [next(chunks) for _ in range(4)]
        assert operate(server, "drain", drained["id"]) == f"{drained['id']} is draining\n"
        expect(page.locator("#live-replicas")).to_have_text("1", timeout=30_000)
        moved = merge_completion_chunks([*received, *chunks])
        expect(page.locator("#live-replicas")).to_have_text("2", timeout=120_000)

        server.signal(kept["ranks"][0]["pid"])
        expect(page.locator("#live-states")).to_have_text("ready, 1 starting", timeout=30_000)
        expect(page.locator("#live-replicas")).to_have_text("1")
    assert moved == reference
    assert drained["id"] not in {replica["id"] for replica in server.replicas()}
    assert [each["replica"] for each in server.events("replica_lost")[num_lost:]] == [kept["id"]]
