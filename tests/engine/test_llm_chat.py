"""The Python API's `chat` and `complete` give what the server does."""

import json

import pydantic
import pytest

from raydec import LLM, RequestError, SamplingParams
from tests.chat_formats import CHAT_FORMATS
from tests.clients import post_ok
from tests.local_server import LocalServer

TEMPLATE = CHAT_FORMATS["qwen3"].template
CHAT = [{"role": "user", "content": "go"}]
SAMPLING = {"seed": 1, "max_tokens": 200}


class Flag(pydantic.BaseModel, extra="forbid"):
    up: bool


TOOLS = [{"type": "function", "function": {"name": "set", "parameters": Flag.model_json_schema(), "strict": True}}]


@pytest.fixture(scope="module")
def llm(tiny):
    return LLM(tiny(), chat_template=TEMPLATE, depth=4)


def test_tool_calls_and_choices_equal_the_servers_and_can_be_sent_back(llm, tiny):
    options = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False, "reasoning_effort": "none"}
    completions = llm.chat(CHAT, SamplingParams(**SAMPLING), n=6, **options)
    history = [*CHAT, completions[0].message, {"role": "tool", "content": "done"}]
    with LocalServer.of(tiny(), chat_template=TEMPLATE) as server:
        served = post_ok(server, "/v1/chat/completions", messages=CHAT, n=6, **options, **SAMPLING)["choices"]
        num_tokens = post_ok(server, "/tokenize", messages=history)["count"]
    functions = [each.tool_calls[0]["function"] for each in completions]
    assert functions == [each["message"]["tool_calls"][0]["function"] for each in served]
    assert {each["arguments"] for each in functions} == {'{"up": true}', '{"up": false}'}
    assert llm.chat(history, SamplingParams(max_tokens=1))[0].prompt_tokens == num_tokens


def test_reasoning_is_apart_from_the_text(llm):
    begun = [*CHAT, {"role": "assistant", "reasoning_content": "So"}]
    sampling = SamplingParams(max_tokens=3, logit_bias={70: 100})
    (completion,) = llm.chat(begun, sampling, continue_final_message=True)
    assert (completion.reasoning, completion.text) == (llm.generate("a", sampling).text, "")


def test_structured_output_and_a_prediction(llm):
    (completion,) = llm.complete("a", SamplingParams(**SAMPLING), json_schema=Flag)
    assert json.loads(completion.text).keys() == {"up"}
    assert {each.text for each in llm.complete("a", SamplingParams(seed=1), choices=["x", "y"], n=16)} == {"x", "y"}
    letters = SamplingParams(seed=1, max_tokens=30, allowed_token_ids=range(70, 90))
    plain = llm.generate("a", letters)
    (predicted,) = llm.complete("a", letters, prediction=plain.text)
    assert predicted.tokens == plain.tokens
    assert predicted.speculation.accepted >= 20 > plain.speculation.accepted


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"n": 0}, "n"),
        ({"tools": ["set"]}, "tools"),
        ({"tools": TOOLS, "tool_choice": "get"}, "tool_choice"),
        ({"regex": "(", "reasoning_effort": "none"}, "regex"),
        ({"choices": "ab"}, "choices"),
        ({"regex": "a", "grammar": "start: 'a'"}, "regex"),
    ],
    ids=str,
)
def test_a_bad_option_is_refused_by_name(llm, options, field):
    with pytest.raises(RequestError) as error:
        llm.chat(CHAT, **options)
    assert error.value.field == field
