"""The input path that the server and the Python API share: its order of checks, and where the two differ."""

import pytest

from raydec import LLM, RequestError, SamplingParams
from tests.clients import post_ok, refusal
from tests.local_server import LocalServer

CHAT_PATH = "/v1/chat/completions"
CHAT = [{"role": "user", "content": "go"}]
# It opens the reasoning section itself, and shows only the last message.
TEMPLATE = "{{ messages[-1].content }}<think>"
CONTEXT_TOKENS = 64


def test_a_body_with_many_faults_is_refused_for_each_in_a_fixed_order(scripted_server):
    faults = {
        "temperature": {"temperature": 3},
        "tool_choice": {"tool_choice": "required"},
        "messages.0.content": {"messages": [{"role": "user"}]},
        "reasoning_effort": {"reasoning_effort": "great"},
        "stop_token_ids": {"stop_token_ids": [10**6]},
        "prediction.content": {"prediction": {"content": [{"type": "image_url"}]}},
        "response_format.json_schema": {"response_format": {"type": "json_schema"}},
        "min_tokens": {"min_tokens": 1},
        "guided_regex": {"guided_regex": "(?=a)b"},
    }
    for field in list(faults):
        body = {"messages": CHAT}
        for fault in faults.values():
            body |= fault
        assert refusal(scripted_server("granite"), CHAT_PATH, body)[0] == field
        del faults[field]


@pytest.fixture(scope="module")
def llm(tiny):
    return LLM(tiny(), chat_template=TEMPLATE, max_model_len=CONTEXT_TOKENS, depth=0)


@pytest.fixture(scope="module")
def server(tiny):
    with LocalServer.of(tiny(), chat_template=TEMPLATE, max_model_len=CONTEXT_TOKENS, depth=0) as running:
        yield running


def test_the_python_api_returns_as_text_what_the_server_parses_as_reasoning(llm, server):
    options = {"max_tokens": 8, "seed": 1}
    completion = llm.generate(CHAT, SamplingParams(**options, logit_bias={70: 100}))
    (choice,) = post_ok(server, CHAT_PATH, messages=CHAT, **options, logit_bias={"70": 100})["choices"]
    assert (choice["message"]["reasoning_content"], choice["message"]["content"]) == (completion.text, "")


@pytest.mark.parametrize(
    ("earlier", "field"),
    [
        ({"role": "user", "content": "x" * 10_000}, "messages"),
        ({"role": "user", "content": [{"type": "image_url"}]}, "messages.0.content"),
        ({"role": "assistant", "tool_calls": [{"function": {"name": "f"}}]}, "messages.0.tool_calls"),
    ],
    ids=["too long", "not text", "tool calls"],
)
def test_only_the_server_screens_messages_that_the_template_would_accept(llm, server, earlier, field):
    assert refusal(server, CHAT_PATH, {"messages": [earlier, *CHAT]})[0] == field
    assert llm.generate([earlier, *CHAT], SamplingParams(max_tokens=1)).tokens


def test_a_chat_that_does_not_fit_is_refused_under_each_apis_own_name_for_it(llm, server):
    messages = [{"role": "user", "content": "x" * CONTEXT_TOKENS}]
    assert refusal(server, CHAT_PATH, {"messages": messages})[0] == "messages"
    with pytest.raises(RequestError, match=r"^prompt: "):
        llm.generate(messages)
