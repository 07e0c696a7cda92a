"""A real model (granite, from the hub) with the default settings, through the unmodified `openai` package."""

import json
from typing import Literal

import openai
import pytest
from pydantic import BaseModel

from loadtests.models import GRANITE
from loadtests.server import Server
from tests.clients import client_of

pytestmark = pytest.mark.slow

TEXT = "The harbour opens at dawn, and the first boats leave before the market has put up its stalls."
GREEDY = {"model": GRANITE, "temperature": 0, "max_tokens": 80}
NO_SPECULATION = {"speculation": {"max_depth": 0}}


class get_temperature(BaseModel):
    """Gives the present temperature in a city."""

    city: str


class Person(BaseModel):
    name: str
    age: int
    trade: Literal["baker", "pilot", "nurse"]


@pytest.fixture(scope="module")
def client():
    with Server(GRANITE) as server:
        assert "Loading weights" in server.log()
        yield client_of(server)
    assert server.process.returncode == 0
    assert server.survivors == []


def test_a_stream_has_accepted_drafts_and_the_same_text_as_without_speculation(client):
    request = GREEDY | {
        "messages": [{"role": "user", "content": f"Repeat this sentence exactly: {TEXT}"}],
        "max_tokens": 40,
    }
    plain = client.chat.completions.create(**request, extra_body=NO_SPECULATION).choices[0].message.content
    assert "the first boats" in plain
    for _ in range(4):  # on a busy machine, the gate may rightly verify nothing in one short answer
        *chunks, last = client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True})
        assert "".join(chunk.choices[0].delta.content for chunk in chunks) == plain
        if last.speculation["accepted"]:
            break
    assert last.speculation["accepted"] > 0


def test_a_tool_loop_with_the_stream_helper(client):
    messages, tools = [], [openai.pydantic_function_tool(get_temperature)]

    def turn(**options):
        with client.chat.completions.stream(**GREEDY, messages=messages, tools=tools, **options) as stream:
            (choice,) = stream.get_final_completion().choices
        messages.append(choice.message)
        return choice

    for city, degrees, tool_choice in (("Oslo", 17, "auto"), ("Lima", 23, "required")):
        messages.append({"role": "user", "content": f"What is the temperature in {city} now?"})
        called = turn(tool_choice=tool_choice)
        (call,) = called.message.tool_calls
        assert (called.finish_reason, call.function.parsed_arguments) == ("tool_calls", get_temperature(city=city))
        messages.append({"role": "tool", "tool_call_id": call.id, "content": json.dumps({"celsius": degrees})})
        assert str(degrees) in turn().message.content


def test_structured_output_with_the_parse_helper(client):
    messages = [{"role": "user", "content": "As JSON with name, age and trade: Ines, 41, flies planes as a pilot."}]
    response = client.chat.completions.parse(**GREEDY, messages=messages, response_format=Person)
    assert response.choices[0].message.parsed == Person(name="Ines", age=41, trade="pilot")
    assert response.speculation["accepted"] > 0


def test_filling_in_the_middle(client):
    code = {"prompt": "def add(first, second):\n    total = ", "suffix": "\n    return total\n"}
    response = client.completions.create(**GREEDY | {"max_tokens": 24}, **code)
    assert "first + second" in response.choices[0].text  # this small model writes out the rest too
    assert (
        response.choices
        == client.completions.create(**GREEDY | {"max_tokens": 24}, **code, extra_body=NO_SPECULATION).choices
    )
