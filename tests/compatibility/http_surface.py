"""The routes, request fields and response fields that a server in this process shows to a client."""

import json
import shutil
import tempfile
import urllib.error
import urllib.request
from pathlib import Path

from tests.compatibility import internals
from tests.compatibility.shapes import STORED, json_fields, schema_rules

_KEY = "key"
_HEADERS = ("www-authenticate", "cache-control", "content-security-policy")
_STREAM = {"stream": True, "stream_options": {"include_usage": True}}
_SHORT = {"max_tokens": 3, "temperature": 0, "speculation": {"detail": True}}
_MESSAGES = [{"role": "user", "content": "a"}]
_CHAT = _SHORT | {"messages": _MESSAGES, "logprobs": True, "top_logprobs": 1}
_COMPLETION = _SHORT | {"prompt": "a", "logprobs": 1}

# Qwen3's chat format, so that a random model can be made to reason and to call a tool.
_TEMPLATE = (
    "{{ tools | tojson if tools }}{% for m in messages %}<|start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n"
    "{% if enable_thinking is defined and not enable_thinking %}<think></think>{% else %}<think>{% endif %}{% endif %}"
)
_ANSWER = {"chat_template_kwargs": {"enable_thinking": False}}
_TOOL_CALL = _ANSWER | {
    "messages": _MESSAGES,
    "tools": [{"type": "function", "function": {"name": "f"}}],
    "tool_choice": {"type": "function", "function": {"name": "f"}},
    "max_tokens": 100,
    "temperature": 0,
}
_CALLS = [
    ("/v1/chat/completions", _CHAT),
    ("/v1/chat/completions", _CHAT | _STREAM),
    ("/v1/chat/completions", _CHAT | _ANSWER),
    ("/v1/chat/completions", _TOOL_CALL),
    ("/v1/chat/completions", _TOOL_CALL | _STREAM),
    ("/v1/chat/completions", {"messages": []}),
    ("/v1/completions", _COMPLETION),
    ("/v1/completions", _COMPLETION | _STREAM),
    ("/v1/responses", _ANSWER | {"input": "a", "max_output_tokens": 3, "temperature": 0}),
    ("/v1/messages", _SHORT | {"messages": _MESSAGES}),
    ("/v1/messages", {"messages": []}),
    ("/v1/messages/count_tokens", {"messages": _MESSAGES}),
    ("/tokenize", {"prompt": "a"}),
    ("/detokenize", {"tokens": [70]}),
    ("/v1/models", None),
    ("/v1/models/tiny", None),
    ("/v1/models/other", None),
    ("/health", None),
    ("/status", None),
    ("/metrics", None),
    ("/", None),
    ("/nowhere", None),
]


def entries():
    with tempfile.TemporaryDirectory() as folder:
        model = shutil.copytree(STORED / "target", Path(folder, "target"))
        Path(model, "chat_template.jinja").write_text(_TEMPLATE)
        settings = {"served_model_name": "tiny", "api_key": _KEY, "kernels": "reference", "depth": 0}
        with internals.local_server(str(model), kv_cache_tokens=1024, **settings) as server:
            yield from _requests(json.loads(_send(server.url + "/openapi.json", None, _KEY)[2]))
            for path, body in _CALLS:
                yield from _response(server.url, path, body, _KEY)
            yield from _response(server.url, "/v1/models", None, "wrong")


def _requests(document):
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            yield f"route {method.upper()} {path}"
            if body := operation.get("requestBody"):
                schema = body["content"]["application/json"]["schema"]
                yield from schema_rules(f"request {path} body", schema, document)


def _send(url, body, key):
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Authorization": f"Bearer {key}"})
    try:
        response = urllib.request.urlopen(request, timeout=60)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return response.status, response.headers, response.read().decode()


def _response(url, path, body, key):
    status, headers, text = _send(url + path, body, key)
    kind = headers.get_content_type()
    name = f"response {path} {status}"
    yield f"{name} is {kind}"
    yield from (f"{name} header {header}" for header in _HEADERS if header in headers)
    if kind == "application/json":
        yield from json_fields(f"{name} body", json.loads(text))
    elif kind == "text/event-stream":
        *chunks, last = [line.removeprefix("data: ") for line in text.splitlines() if line.startswith("data: ")]
        yield f"{name} stream ends with {last}"
        for chunk in chunks:
            yield from json_fields(f"{name} chunk", json.loads(chunk))
