"""Every kind of response fits OpenAI's definition of it."""

import json
import urllib.request

import pydantic
import pytest

from tests.chat_formats import CHAT_FORMATS
from tests.clients import post
from tests.openai_schemas import check, check_stream

CHAT = {
    "messages": [{"role": "user", "content": "go"}],
    "tools": [{"type": "function", "function": {"name": name}} for name in ("write", "wait")],
    "logprobs": True,
    "top_logprobs": 1,
    "speculation": {"max_depth": 3, "detail": True},
}
STREAM = {"stream": True, "stream_options": {"include_usage": True, "continuous_usage_stats": True}}


@pytest.fixture(scope="module")
def server(scripted_server):
    server = scripted_server("qwen3")
    server.script(CHAT_FORMATS["qwen3"].write("so", "", [("write", {"text": "é\n", "line": 12}), ("wait", {})]))
    return server


def test_a_chat_with_reasoning_and_tool_calls(server):
    check("CreateChatCompletionResponse", post(server, "/v1/chat/completions", CHAT)[2])
    check_stream("CreateChatCompletionStreamResponse", post(server, "/v1/chat/completions", CHAT | STREAM)[2])


def test_a_completion_a_list_of_models_and_an_error(server):
    check("CreateCompletionResponse", post(server, "/v1/completions", {"prompt": "a", "logprobs": 1})[2])
    check("ErrorResponse", post(server, "/v1/completions", {})[2])
    with urllib.request.urlopen(f"{server.url}/v1/models") as response:
        check("ListModelsResponse", response.read())


@pytest.mark.parametrize("damage", [{"created": "1"}, {"object": "chat"}, {"choices": [{"index": 0}]}], ids=str)
def test_the_check_refuses_a_damaged_response(server, damage):
    response = json.loads(post(server, "/v1/completions", {"prompt": "a"})[2])
    with pytest.raises(pydantic.ValidationError):
        check("CreateCompletionResponse", json.dumps(response | damage))
