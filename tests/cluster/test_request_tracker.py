"""The router's request tracker over a real engine, with the replica lost after every possible token."""

import asyncio
from dataclasses import replace

import pytest
from opentelemetry.trace import NoOpTracer

from raydec import SamplingParams
from raydec.api.backend import ApiError
from raydec.cluster.router import request_tracker
from raydec.cluster.router.request_tracker import RequestTracker
from raydec.core.request import RequestUpdate, SpeculationStats
from raydec.core.settings import ServeSettings
from raydec.engine.startup.build import build_local_engine
from raydec.engine.startup.resolve import resolve_config
from raydec.inputs.request import ProcessedRequest
from raydec.telemetry.metrics import RouterMetrics
from raydec.telemetry.request_telemetry import RequestTelemetry
from raydec.text.stream import Delta

SAMPLING = SamplingParams(seed=4, max_tokens=24, logprobs=1, presence_penalty=0.8, repetition_penalty=1.3)


@pytest.fixture(scope="module")
def parts(tiny):
    resolved, tokenizer = resolve_config(
        ServeSettings(model=tiny(), depth=2, drafter=tiny("llama"), max_wait_seconds=1)
    )
    return resolved, tokenizer, build_local_engine(resolved)


def start(parts, sampling, send, has_unread_tokens=lambda: False):
    resolved, tokenizer, _ = parts
    tracker = RequestTracker(resolved.settings, tokenizer, send, has_unread_tokens)
    sampling = resolved.limits.resolve_sampling([5], sampling)
    telemetry = RequestTelemetry(NoOpTracer(), RouterMetrics(), "id", "chat", "model", sampling, {})
    request = ProcessedRequest("id", "text_completion", [([5, 6], sampling)], 2, None, 0, None, {})
    return tracker, tracker.start(request, telemetry)


async def serve(parts, sampling, lose_at=None):
    engine = parts[2]
    calls = {}

    def send(request, replica, trace):
        engine.add(request)
        calls[request.id] = asyncio.get_running_loop().create_future()
        return calls[request.id]

    tracker, output = start(parts, sampling, send)
    tracker.set_replicas({"first": (10_000, 0)}, {"first"})
    step = 0
    while not all(stream.text.finish_reason for stream in output.choices):
        updates = engine.step()
        if step == lose_at:  # this step's tokens are delayed, and turn up after the stream has moved
            for name in calls:
                engine.cancel(name)
            tracker.set_replicas({"second": (10_000, 0)}, {"second"})
        tracker.on_tokens(updates)
        step += 1
    for name in calls:
        engine.cancel(name)
    wholes = [Delta(), Delta()]
    for index, delta in (await output.next()).items():
        wholes[index].extend(delta)
    return wholes, output.usage().completion_tokens, len(calls), step


def test_a_stream_resumes_at_any_token_even_inside_a_stop_string_or_a_character(parts):
    text = asyncio.run(serve(parts, SAMPLING))[0][0].text
    sampling = replace(SAMPLING, stop=[text[-12:-4], text[2:8] + "never"])
    expected, tokens, _, steps = asyncio.run(serve(parts, sampling))
    assert (expected[0].text, expected[0].finish_reason) == (text[:-12], "stop")
    for lose_at in range(steps):
        wholes, count, attempts, _ = asyncio.run(serve(parts, sampling, lose_at))
        assert (wholes, count) == (expected, tokens)
        assert attempts > 2


def test_a_request_that_no_replica_takes_gets_a_503(parts):
    async def wait():
        await start(parts, SAMPLING, None)[1].next()

    with pytest.raises(ApiError, match="no replica took the request") as caught:
        asyncio.run(wait())
    assert caught.value.status == 503


def test_a_refused_request_counts_as_demand(parts):
    async def rates():
        resolved, *rest = parts
        one_place = replace(resolved, settings=replace(resolved.settings, max_queue=1))
        tracker, output = start((one_place, *rest), SAMPLING, None)
        before = tracker.demand()
        with pytest.raises(ApiError, match="waiting already"):
            tracker.start(output.request, output.telemetry)
        return before, tracker.demand()

    before, after = asyncio.run(rates())
    assert after.num_streams == before.num_streams == 2
    assert after.prompt_tokens_per_second == pytest.approx(2 * before.prompt_tokens_per_second, rel=0.2)


async def turn_the_loop():
    for _ in range(20):
        await asyncio.sleep(0)


@pytest.mark.parametrize("tokens_arrive", [True, False])
def test_only_its_last_token_completes_a_stream_whose_handle_call_has_returned(parts, monkeypatch, tokens_arrive):
    monkeypatch.setattr(request_tracker, "_LAST_TOKENS_TIMEOUT_SECONDS", 0)
    calls = {}
    router_is_behind = True

    def send(request, replica, trace):
        calls[request.id] = asyncio.get_running_loop().create_future()
        return calls[request.id]

    async def run():
        nonlocal router_is_behind
        tracker, output = start(parts, SAMPLING, send, lambda: router_is_behind)
        tracker.set_replicas({"a": (10_000, 0)}, {"a"})
        for call in calls.values():
            call.set_result(None)
        await turn_the_loop()
        assert tracker.streams.running.keys() == calls.keys()
        if tokens_arrive:
            tracker.on_tokens([RequestUpdate(name, [70], [], SpeculationStats(), 0, "length") for name in calls])
        router_is_behind = False
        await turn_the_loop()
        tracker.set_replicas({"b": (10_000, 0)}, {"b"})
        return [(stream.text.finish_reason, stream.failover and stream.failover.cause) for stream in output.choices]

    expected = ("length", None) if tokens_arrive else (None, "its last tokens were lost")
    assert asyncio.run(run()) == [expected] * 2
    assert len(calls) == (2 if tokens_arrive else 4)


@pytest.mark.filterwarnings("ignore::DeprecationWarning:ray")
@pytest.mark.parametrize("has_replica", [False, True], ids=["queued", "running"])
def test_a_retiring_router_tells_its_clients_to_retry_before_it_is_killed(parts, monkeypatch, has_replica):
    from raydec.cluster.router import retirement

    monkeypatch.setattr(retirement, "_wait_until_stopping", lambda *_: asyncio.sleep(0))
    monkeypatch.setattr(retirement, "_MAX_QUEUE_SECONDS", 0)

    async def retire():
        tracker, output = start(parts, SAMPLING, lambda *_: asyncio.get_running_loop().create_future())
        tracker.set_replicas({"a": (10_000, 0)} if has_replica else {}, {"a"})
        retiring = asyncio.create_task(retirement.retire_when_stopped("router", tracker, drain_seconds=3.2))
        with pytest.raises(ApiError) as refusal:
            await output.complete()
        assert (refusal.value.status, refusal.value.code) == (503, "shutting_down")
        assert retiring.done() == has_replica  # a running request gets all of the time that there is

    asyncio.run(retire())
