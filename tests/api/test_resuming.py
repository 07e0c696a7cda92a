"""A stream goes on from any event, given the same request and that event's id."""

import asyncio
import json
import urllib.error
import urllib.request

import anthropic
import httpx2
import openai
import pytest

from raydec import AsyncResumingTransport, ResumingTransport
from raydec.api.backend import ApiError
from raydec.core.speculation.gate import FixedGate
from tests.api.test_tools import CALLS, CHAT, CHAT_PATH, WRITE_SCHEMA, tools
from tests.chat_formats import CHAT_FORMATS
from tests.local_server import LocalServer

ANSWER = CHAT_FORMATS["qwen3"].write("Hm, é.", "I will.", CALLS) + "\nDone."
BODIES = {
    CHAT_PATH: {"messages": CHAT, "tools": tools(), "stream_options": {"include_usage": True}, "logprobs": True},
    "/v1/responses": {"input": "go", "tools": [{"type": "function"} | each["function"] for each in tools()]},
    "/v1/messages": {
        "messages": CHAT,
        "max_tokens": 2000,
        "thinking": {"type": "enabled", "budget_tokens": 1024},
        "tools": [{"name": "write", "input_schema": WRITE_SCHEMA}, {"name": "wait", "input_schema": {}}],
    },
}
TEXT_KEYS = ("content", "reasoning_content", "arguments", "text", "thinking", "partial_json", "delta")


@pytest.fixture(scope="module")
def sampler(tiny):
    """A real model, whose unseeded answers differ every time."""
    with LocalServer.of(tiny(), depth=2) as server:
        yield server


@pytest.fixture
def scripted(scripted_server):
    server = scripted_server("qwen3")
    server.script(ANSWER)
    return server


def stream(server, path, body, last_id=None):
    """Returns each event's id and payload."""
    headers = {"Last-Event-ID": last_id} if last_id else {}
    request = urllib.request.Request(server.url + path, json.dumps(body | {"stream": True}).encode(), headers)
    with urllib.request.urlopen(request, timeout=60) as response:
        events = [
            dict(line.split(": ", 1) for line in it.split("\n")) for it in response.read().decode().split("\n\n")[:-1]
        ]
    return [(each.get("id"), each["data"] if each["data"] == "[DONE]" else json.loads(each["data"])) for each in events]


def refusal(*arguments):
    with pytest.raises(urllib.error.HTTPError) as raised:
        stream(*arguments)
    error = json.load(raised.value)["error"]
    assert (raised.value.code, error["code"]) == (400, "cannot_resume")
    return error["message"]


def characters(value, path=()):
    """Flattens an event, so that two streams compare equal however their text and their lists were cut up."""
    if isinstance(value, dict):
        path += tuple(value[key] for key in ("index", "output_index") if key in value)
        for key, item in value.items():
            if key not in ("sequence_number", "completed_at", "speculation"):
                yield from characters(item, (*path, key))
    elif isinstance(value, list):
        for item in value:
            yield from characters(item, path)
    elif isinstance(value, str) and path and path[-1] in TEXT_KEYS:
        yield from ((path, character, True) for character in value)
    else:
        yield path, value, "logprobs" in path and value is not None


def gist(events):
    """What a client makes of a stream: each place's text, and the set of all its other values."""
    texts = {}
    others = set()
    for path, value, adds_up in characters([payload for _, payload in events]):
        if adds_up:
            texts.setdefault(path, []).append(value)
        elif "cached_tokens" not in path and "cache_read_input_tokens" not in path:
            others.add((path, value))
    return texts, others


def outline(events):
    kinds = [payload.get("type") for _, payload in events if payload != "[DONE]"]
    return [kind for kind in kinds if kind and not kind.endswith((".delta", "block_delta"))]


@pytest.mark.parametrize("path", BODIES)
def test_each_format_goes_on_from_every_event_though_its_tokens_come_in_other_batches(scripted, monkeypatch, path):
    monkeypatch.setattr(scripted.engine, "gate", FixedGate(30))
    whole = stream(scripted, path, BODIES[path])
    assert len({event_id for event_id, _ in whole}) == len(whole) > 6
    monkeypatch.setattr(scripted.engine, "gate", FixedGate(64))
    for count, (event_id, _) in enumerate(whole, 1):
        joined = whole[:count] + stream(scripted, path, BODIES[path], event_id)
        assert gist(joined) == gist(whole)
        assert outline(joined) == outline(whole)
        assert joined[-1][0].endswith(".end")
        if path == "/v1/responses":
            assert [payload["sequence_number"] for _, payload in joined] == list(range(len(joined)))


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT_PATH, {"messages": CHAT, "n": 3, "structured_outputs": {"regex": "[a-h ]{20,30}"}}),
        ("/v1/completions", {"prompt": ["ab", "ab"], "echo": True, "logprobs": 1, "stop": "aab"}),
    ],
    ids=["choices under a grammar", "two prompts"],
)
def test_an_unseeded_stream_can_be_resumed_again_and_again(sampler, path, body):
    body |= {"max_tokens": 24}
    whole = stream(sampler, path, body)
    texts = [text for place, text in gist(whole)[0].items() if place[-1] in ("text", "content")]
    assert len(set(map(tuple, texts))) == len(texts) > 1
    assert gist(stream(sampler, path, body))[0] != gist(whole)[0]
    joined = whole[:1]
    while not joined[-1][0].endswith(".end"):
        joined += stream(sampler, path, body, joined[-1][0])[:7]
    assert gist(joined) == gist(whole)


def test_an_id_that_does_not_fit_is_refused(sampler, tiny):
    body = {"messages": CHAT, "max_tokens": 9, "ignore_eos": True}
    event_id, _ = stream(sampler, CHAT_PATH, body)[2]
    assert "another request" in refusal(sampler, CHAT_PATH, body | {"max_tokens": 10}, event_id)
    assert "another request" in refusal(sampler, "/v1/messages", body, event_id)
    assert "another request" in refusal(sampler, CHAT_PATH, body, event_id.replace(".3.", ".2.", 1))
    for nonsense in ("7", event_id[:-12], event_id * 50):
        assert "is not the id" in refusal(sampler, CHAT_PATH, body, nonsense)
    with LocalServer.of(tiny(), quantize="int8") as other:
        assert "or deployment" in refusal(other, CHAT_PATH, body, event_id)


@pytest.mark.parametrize("other_answer", [ANSWER.replace("Hm", "Um"), "Hm."], ids=["other tokens", "fewer"])
def test_other_tokens_are_never_joined_to_those_that_were_sent(scripted, other_answer):
    event_id, _ = stream(scripted, CHAT_PATH, BODIES[CHAT_PATH])[1]
    scripted.script(other_answer)
    assert "other tokens" in refusal(scripted, CHAT_PATH, BODIES[CHAT_PATH], event_id)


def test_ids_can_be_turned_off(tiny):
    with LocalServer.of(tiny(), event_ids=False) as server:
        assert {event_id for event_id, _ in stream(server, CHAT_PATH, {"messages": CHAT, "max_tokens": 3})} == {None}


def test_openais_client_takes_a_keep_alive_after_an_id(scripted, monkeypatch):
    monkeypatch.setattr("raydec.api.streaming.KEEP_ALIVE_SECONDS", 0.001)
    step = scripted.engine.step
    idle_steps = iter([False, *[True] * 2000])
    monkeypatch.setattr(scripted.engine, "step", lambda: [] if next(idle_steps, False) else step())
    client = openai.OpenAI(base_url=f"{scripted.url}/v1", api_key="none")
    chunks = list(client.chat.completions.create(model=scripted.model, messages=CHAT, stream=True))
    assert chunks[-1].choices[0].finish_reason == "stop"


class BreakingConnections:
    """Stands between a transport and the server, and breaks each connection in the next of these ways."""

    def __init__(self, *faults):
        self.faults = list(faults)
        self.inner = httpx2.HTTPTransport()

    def __call__(self, request):
        fault = self.faults.pop(0) if self.faults else None
        if fault == "refused":
            raise httpx2.ConnectError("refused")
        if isinstance(fault, int):
            return httpx2.Response(fault, text="no")
        response = self.inner.handle_request(request)
        content = response.read()
        return httpx2.Response(200, headers=response.headers, stream=BrokenBody(content, fault))


class BrokenBody(httpx2.SyncByteStream, httpx2.AsyncByteStream):
    def __init__(self, content, fault):
        self.content = {None: content, "at once": content[:30]}.get(fault, content[: len(content) // 2])
        self.fault = fault

    def __iter__(self):
        yield from (self.content[start : start + 100] for start in range(0, len(self.content), 100))
        if self.fault in ("reset", "at once"):
            raise httpx2.ReadError("reset")

    async def __aiter__(self):
        for data in self:
            yield data


FAULTS = ("at once", "reset", "refused", 503, "closed")


@pytest.fixture
def no_delay(monkeypatch):
    monkeypatch.setattr("raydec.client._FIRST_DELAY_SECONDS", 0.001)


def openai_through(server, connections, **options):
    http_client = openai.DefaultHttpxClient(transport=ResumingTransport(httpx2.MockTransport(connections), **options))
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", http_client=http_client, max_retries=0)


def text_of(client, server):
    chunks = client.completions.create(model=server.model, prompt="ab", max_tokens=30, seed=1, stream=True)
    return "".join(chunk.choices[0].text for chunk in chunks)


def test_the_transport_hides_broken_connections_from_openais_client(sampler, no_delay):
    connections = BreakingConnections(*FAULTS)
    expected = text_of(openai_through(sampler, BreakingConnections()), sampler)
    assert text_of(openai_through(sampler, connections), sampler) == expected != ""
    assert connections.faults == []


def test_time_that_a_server_spends_catching_up_is_no_outage(sampler, no_delay):
    expected = text_of(openai_through(sampler, BreakingConnections()), sampler)
    connections = BreakingConnections("reset", *["at once"] * 5)
    assert text_of(openai_through(sampler, connections, max_outage_seconds=0), sampler) == expected


def test_the_asynchronous_transport_hides_them_from_anthropics_client(scripted, no_delay):
    async def final_message():
        transport = AsyncResumingTransport(httpx2.MockTransport(connections))
        http_client = anthropic.DefaultAsyncHttpxClient(transport=transport)
        client = anthropic.AsyncAnthropic(base_url=scripted.url, api_key="none", http_client=http_client)
        async with client.messages.stream(model=scripted.model, **BODIES["/v1/messages"]) as events:
            return await events.get_final_message()

    connections = BreakingConnections(*FAULTS)
    thinking, text, *calls, last = asyncio.run(final_message()).content
    assert (thinking.thinking, text.text, last.text) == ("Hm, é.", "I will.", "Done.")
    assert [(call.name, call.input) for call in calls] == CALLS
    assert connections.faults == []


def test_the_transport_resumes_after_a_server_that_is_stopping(sampler, monkeypatch, no_delay):
    client = openai_through(sampler, BreakingConnections())
    expected = text_of(client, sampler)
    step = sampler.engine.step
    countdown = [4]

    def step_then_stop():
        countdown[0] -= 1
        for output in list(sampler._tracker.open_requests) if countdown == [0] else ():
            output.fail(ApiError(503, "shutting_down", "the server is shutting down"))
        return step()

    monkeypatch.setattr(sampler.engine, "step", step_then_stop)
    assert text_of(client, sampler) == expected
    assert countdown[0] < 0


@pytest.mark.parametrize(
    ("faults", "message"),
    [
        (["reset", 400], "refused to resume"),
        (["reset", *["refused"] * 99], "not resumed in 0.02 s"),
        (["reset", *["at once"] * 99], "not resumed in 32 connections"),
    ],
)
def test_the_transport_says_why_it_gave_up(sampler, no_delay, faults, message):
    with pytest.raises((openai.APIConnectionError, httpx2.RequestError)) as raised:
        text_of(openai_through(sampler, BreakingConnections(*faults), max_outage_seconds=0.02), sampler)
    assert message in str(raised.value.__cause__ or raised.value)
