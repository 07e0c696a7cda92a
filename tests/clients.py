"""Talking to a real server."""

import json
import secrets
import urllib.error
import urllib.request

import openai

PROMPT_EXPORT = {"OTEL_BSP_SCHEDULE_DELAY": "200"}


def client_of(server, **options):
    options = {"api_key": server.api_key or "none", "max_retries": 0, "timeout": 90} | options
    return openai.OpenAI(base_url=f"{server.url}/v1", **options)


def post(server, path, body):
    """The status, the headers and the text, for what the `openai` client would not send or show."""
    raw = body if isinstance(body, bytes) else json.dumps(body).encode()
    request = urllib.request.Request(server.url + path, raw, {"Authorization": f"Bearer {server.api_key}"})
    try:
        with urllib.request.urlopen(request, timeout=90) as response:
            return response.status, response.headers, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.headers, error.read().decode()


def new_trace():
    """A trace id, and the headers that ask for it under the parent span abab…"""
    trace_id = secrets.token_hex(16)
    return trace_id, {"traceparent": f"00-{trace_id}-{'ab' * 8}-01"}


def gather(chunks):
    """A completion stream's text, logprobs and finish reasons, by choice."""
    choices = {}
    for choice in (choice for chunk in chunks for choice in chunk.choices):
        text, logprobs, reasons = choices.get(choice.index, ("", [], []))
        choices[choice.index] = (
            text + choice.text,
            logprobs + (choice.logprobs.token_logprobs if choice.logprobs else []),
            reasons + [choice.finish_reason] * bool(choice.finish_reason),
        )
    return [choices[index] for index in sorted(choices)]


def rebuild(chunks):
    """A chat stream's only choice, as `summary` gives a whole one."""
    reasoning, text, calls, reasons = "", "", {}, []
    for choice in (choice for chunk in chunks for choice in chunk.choices):
        reasoning, text = reasoning + getattr(choice.delta, "reasoning_content", ""), text + choice.delta.content
        reasons += [choice.finish_reason] * bool(choice.finish_reason)
        for piece in choice.delta.tool_calls or ():
            assert (piece.index in calls) == (piece.id is None) == (piece.function.name is None)
            name, arguments = calls.get(piece.index, (piece.function.name, ""))
            calls[piece.index] = name, arguments + piece.function.arguments
    (reason,) = reasons
    return reasoning, text, list(calls.values()), reason


def summary(choice):
    """Reasoning, content, calls and the finish reason."""
    message = choice.message
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or ()]
    return getattr(message, "reasoning_content", ""), message.content or "", calls, choice.finish_reason


def refusal(server, path, body):
    """The field and the message of a 400."""
    status, _, text = post(server, path, body)
    assert status == 400, text
    return json.loads(text)["error"]["param"], json.loads(text)["error"]["message"]
