"""Client helpers for tests that talk to a server over HTTP."""

import json
import secrets
import urllib.error
import urllib.request

import openai

# An environment in which a server exports its spans every 200 ms, and not every 5 s.
FAST_SPAN_EXPORT = {"OTEL_BSP_SCHEDULE_DELAY": "200"}
_TIMEOUT_SECONDS = 90


def client_of(server, **options):
    """Returns an `openai` client for the server. It never retries, so a test sees every failure."""
    options = {"api_key": server.api_key or "none", "max_retries": 0, "timeout": _TIMEOUT_SECONDS} | options
    return openai.OpenAI(base_url=f"{server.url}/v1", **options)


def post(server, path, body, headers=None):
    """Sends a raw request, for what the `openai` client won't send or show. Returns the status, headers and text."""
    raw = body if isinstance(body, bytes) else json.dumps(body).encode()
    headers = {"Authorization": f"Bearer {server.api_key}"} | (headers or {})
    request = urllib.request.Request(server.url + path, raw, headers)
    try:
        with urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS) as response:
            return response.status, response.headers, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.headers, error.read().decode()


def post_ok(server, path, **body):
    """Sends a request that must succeed, and returns the decoded response."""
    status, _, text = post(server, path, body)
    assert status == 200, text
    return json.loads(text)


def refusal(server, path, body):
    """Sends a request that must get a 400, and returns the field that the error names, and its message."""
    status, _, text = post(server, path, body)
    assert status == 400, text
    error = json.loads(text)["error"]
    return error["param"], error["message"]


def named_events(stream):
    """Returns the payloads of a stream in which each event is named after its payload's type."""
    events = []
    for event in stream.strip().split("\n\n"):
        *_, name, data = event.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events


def new_trace():
    """Returns a new trace id, and headers that put a request in that trace, under the parent span id abab...ab."""
    trace_id = secrets.token_hex(16)
    return trace_id, {"traceparent": f"00-{trace_id}-{'ab' * 8}-01"}


def merge_completion_chunks(chunks):
    """Merges the chunks of a completion. Returns each choice's text, token logprobs and list of finish reasons."""
    choices = {}
    for chunk in chunks:
        for choice in chunk.choices:
            text, logprobs, finish_reasons = choices.get(choice.index, ("", [], []))
            if choice.logprobs:
                logprobs += choice.logprobs.token_logprobs
            if choice.finish_reason:
                finish_reasons.append(choice.finish_reason)
            choices[choice.index] = (text + choice.text, logprobs, finish_reasons)
    return [choices[index] for index in sorted(choices)]


def summarize_chat_choice(choice):
    """Returns a choice's reasoning, its content, the name and arguments of each tool call, and its finish reason."""
    message = choice.message
    tool_calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or ()]
    return getattr(message, "reasoning_content", ""), message.content or "", tool_calls, choice.finish_reason


def summarize_chat_stream(chunks):
    """Merges the chunks of a chat stream with one choice, into the form that `summarize_chat_choice` returns."""
    reasoning = ""
    content = ""
    tool_calls = {}
    finish_reasons = []
    for choice in (choice for chunk in chunks for choice in chunk.choices):
        reasoning += getattr(choice.delta, "reasoning_content", "")
        content += choice.delta.content
        if choice.finish_reason:
            finish_reasons.append(choice.finish_reason)
        for fragment in choice.delta.tool_calls or ():
            # A call's first fragment has its id and its name, and no later fragment does.
            assert (fragment.index in tool_calls) == (fragment.id is None) == (fragment.function.name is None)
            name, arguments = tool_calls.get(fragment.index, (fragment.function.name, ""))
            tool_calls[fragment.index] = (name, arguments + fragment.function.arguments)
    (finish_reason,) = finish_reasons
    return reasoning, content, list(tool_calls.values()), finish_reason
