"""Promise 3 on real actors."""

import signal
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from loadtests.collector import Collector
from loadtests.server import Server, wait_for
from tests.clients import PROMPT_EXPORT, client_of, gather, new_trace

CALL = {"prompt": "abc", "n": 2, "seed": 9, "max_tokens": 2500, "logprobs": 0, "frequency_penalty": 0.01}


@pytest.fixture(scope="module")
def collector():
    with Collector() as running:
        yield running


@pytest.fixture(scope="module")
def server(tiny, collector):
    model, environment = tiny(max_position_embeddings=32768), collector.environment("grpc") | PROMPT_EXPORT
    with Server(model, environment=environment, drafter=model, depth=3, min_replicas=2) as running:
        yield running
    assert running.survivors == []


def stream(server, headers=None, **changes):
    options = {"stream_options": {"include_usage": True}, "extra_body": {"ignore_eos": True}, "extra_headers": headers}
    return client_of(server).completions.create(model=server.model, stream=True, **options, **CALL | changes)


def whole_fleet(server):
    return len([replica for replica in server.replicas("ready") if replica["drafters"]]) == 2


@pytest.fixture(scope="module")
def reference(server):
    return gather(stream(server))


def test_a_request_that_kills_replicas_fails_in_the_end(server):
    """It comes first: the later tests' deaths are no stream's fault, so each would add a trial."""
    wait_for(lambda: whole_fleet(server), "two replicas")
    with ThreadPoolExecutor(1) as thread:
        doomed, killed = thread.submit(stream, server, prompt=[9] * 32000, n=1, max_tokens=5), set()

        def kill_its_replica():
            for replica in server.replicas("ready"):
                if replica["running"] + replica["waiting"]:
                    killed.add(replica["id"])
                    server.signal(replica["ranks"][0]["pid"])
            return doomed.done()

        wait_for(kill_its_replica, "the request to fail", 300)
    with pytest.raises(openai.InternalServerError, match="4 replicas failed while serving this request"):
        doomed.result()
    assert len(killed) == 4
    assert not server.events("drafter_lost")  # though each lost its line to a rank
    assert len(gather(stream(server, max_tokens=5))) == 2


@pytest.mark.parametrize(
    ("victim", "blow", "every"),
    [
        ("rank", signal.SIGKILL, True),
        ("replica", signal.SIGKILL, False),
        ("rank", signal.SIGSTOP, False),
        ("replica", signal.SIGSTOP, False),
    ],
    ids=["every rank dies", "a replica dies", "a rank hangs", "a replica hangs"],
)
def test_a_stream_resumes_with_the_same_tokens(server, collector, reference, victim, blow, every):
    wait_for(lambda: whole_fleet(server), "two replicas")
    replicas, (trace_id, headers) = server.replicas("ready"), new_trace()
    chunks = stream(server, headers)  # the two choices go to different replicas
    heard = [next(chunks) for _ in range(4)]
    for replica in replicas if every else replicas[:1]:
        server.signal(replica["pid"] if victim == "replica" else replica["ranks"][0]["pid"], blow)
    assert gather([*heard, *chunks]) == reference
    if (victim, blow) != ("replica", signal.SIGSTOP):  # there the ranks may finish the stream without it
        spans = wait_for(lambda: [s for s in collector.trace(trace_id) if s.name == "failover"], "a failover span", 20)
        assert replicas[0]["id"] in {span.attributes["raydec.lost_replica"] for span in spans}
    wait_for(lambda: replicas[0]["id"] not in {replica["id"] for replica in server.replicas("ready")}, "its removal")


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP], ids=["dies", "hangs"])
def test_a_lost_drafter_costs_no_token_and_is_restarted(server, reference, blow):
    wait_for(lambda: whole_fleet(server), "two replicas")
    replicas, failovers = server.replicas("ready"), server.metric("failovers_total")
    chunks = stream(server)
    heard = [next(chunks) for _ in range(4)]
    victims = {replica["drafters"][0]["pid"] for replica in replicas}
    for pid in victims:
        server.signal(pid, blow)
    assert gather([*heard, *chunks]) == reference

    def replaced():
        drafters = {drafter["pid"] for replica in server.replicas("ready") for drafter in replica["drafters"]}
        return len(drafters - victims) == 2 and server.metric("drafter_up") == 2

    wait_for(replaced, "new drafters")
    assert list(stream(server, max_tokens=41))[-1].speculation["acceptance_length"] > 3
    assert [replica["ranks"] for replica in server.replicas()] == [replica["ranks"] for replica in replicas]
    assert server.metric("failovers_total") == failovers


def test_a_request_follows_its_prefix(server):
    wait_for(lambda: whole_fleet(server), "two replicas")
    prompts = [[token] * 200 for token in (5, 6)]
    list(stream(server, prompt=prompts, n=1, max_tokens=1))  # one to each replica
    for prompt in prompts * 2:
        usage = list(stream(server, prompt=[*prompt, 7], n=1, max_tokens=1))[-1].usage
        assert usage.prompt_tokens_details.cached_tokens == 192
