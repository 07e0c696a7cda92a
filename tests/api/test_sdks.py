"""Each client, on its defaults, runs a tool loop that ends in typed output, streamed and not."""

import asyncio
import json
import re

import pydantic
import pytest

from tests.chat_formats import CHAT_FORMATS

pytestmark = pytest.mark.slow  # the packages take long to import

MODEL = "qwen3"
QUESTION = "How warm is Oslo?"
EXPECTED = {"city": "Oslo", "degrees": 17}


class Weather(pydantic.BaseModel):
    city: str
    degrees: int


def thermometer(city: str) -> str:
    """Reads a city's temperature."""
    return f"reading={len(city) + 13}"


def act(prompt):
    """Calls the tool, and then answers with what it returned, by whichever means the client has offered."""
    reading = re.search(r"reading=(\d+)", prompt)
    weather = reading and {"city": "Oslo", "degrees": int(reading[1])}
    calls = [("final_result", weather)] * ("final_result" in prompt) if reading else [("thermometer", {"city": "Oslo"})]
    answer = CHAT_FORMATS[MODEL].write("Let me see.", "" if calls else json.dumps(weather), calls)
    return answer.partition("</think>\n\n")[2] if prompt.endswith("</think>") else answer


@pytest.fixture(autouse=True)
def server(scripted_server, monkeypatch):
    server = scripted_server(MODEL)
    server.script(act)
    variables = {
        "OPENAI_BASE_URL": f"{server.url}/v1",
        "OPENAI_API_KEY": "none",
        "ANTHROPIC_BASE_URL": server.url,
        "ANTHROPIC_API_KEY": "none",
        "OPENAI_AGENTS_DISABLE_TRACING": "1",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    return server


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def streamed(request):
    return request.param


def thermometer_tool():
    import openai

    return openai.pydantic_function_tool(pydantic.create_model("thermometer", city=str))


def test_openai_chat(streamed):
    import openai

    completions = openai.OpenAI().chat.completions
    messages = [{"role": "user", "content": QUESTION}]

    def ask():
        request = {"model": MODEL, "messages": messages, "tools": [thermometer_tool()], "response_format": Weather}
        if not streamed:
            return completions.parse(**request).choices[0].message
        with completions.stream(**request) as stream:
            return stream.get_final_completion().choices[0].message

    messages.append(ask())
    (call,) = messages[-1].tool_calls
    result = thermometer(call.function.parsed_arguments.city)
    messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    assert ask().parsed.model_dump() == EXPECTED


def test_openai_responses(streamed):
    import openai

    responses = openai.OpenAI().responses

    def ask(**request):
        request |= {"model": MODEL, "tools": [thermometer_tool()], "text_format": Weather}
        if not streamed:
            return responses.parse(**request)
        with responses.stream(**request) as stream:
            return stream.get_final_response()

    first = ask(input=QUESTION)
    call = first.output[-1]
    result = {"type": "function_call_output", "call_id": call.call_id}
    result["output"] = thermometer(call.parsed_arguments.city)
    assert ask(input=[result], previous_response_id=first.id).output_parsed.model_dump() == EXPECTED


def test_anthropic(streamed):
    import anthropic

    runner = anthropic.Anthropic().beta.messages.tool_runner(
        model=MODEL,
        max_tokens=1024,
        messages=[{"role": "user", "content": QUESTION}],
        tools=[anthropic.beta_tool(thermometer)],
        output_format=Weather,
        stream=streamed,
    )
    assert runner.until_done().parsed_output.model_dump() == EXPECTED


def test_openai_agents(streamed, server):
    import agents
    import openai

    agent = agents.Agent("forecaster", model=MODEL, tools=[agents.function_tool(thermometer)], output_type=Weather)

    async def run():
        async with openai.AsyncOpenAI() as client:  # by default one is shared, and would outlive this event loop
            agents.set_default_openai_client(client, use_for_tracing=False)
            if not streamed:
                return await agents.Runner.run(agent, QUESTION)
            result = agents.Runner.run_streamed(agent, QUESTION)
            assert [event async for event in result.stream_events()]
            return result

    assert asyncio.run(run()).final_output.model_dump() == EXPECTED
    assert "<think>Let me see.</think>" in server.tokenizer.decode(server.last_prompt)


@pytest.mark.parametrize("provider", ["openai", "openai-chat", "anthropic"])
def test_pydantic_ai(streamed, provider):
    import pydantic_ai

    async def run():
        async with pydantic_ai.Agent(f"{provider}:{MODEL}", tools=[thermometer], output_type=Weather) as agent:
            if not streamed:
                return (await agent.run(QUESTION)).output
            async with agent.run_stream(QUESTION) as result:
                return await result.get_output()

    assert asyncio.run(run()).model_dump() == EXPECTED
