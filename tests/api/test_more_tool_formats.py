"""Tool calls of DeepSeek, MiniMax, Llama 3 and Mistral, Kimi's declarations, and look-alike templates."""

import pytest

from raydec.text.parsers.chat_format import ChatFormat
from raydec.text.parsers.typescript import declare_tools
from tests.api.test_tools import CALLS, CHAT, CHAT_PATH, answer, tools
from tests.chat_formats import MORE_FORMATS
from tests.clients import post_ok

each_format = pytest.mark.parametrize("name", MORE_FORMATS)


@each_format
@pytest.mark.parametrize("strict", [False, True])
def test_calls_are_parsed_and_text_stays_text(scripted_server, name, strict):
    server = scripted_server(name)
    calls = CALLS if MORE_FORMATS[name].has_parallel_calls else CALLS[:1]
    server.script(MORE_FORMATS[name].write("", "", calls))
    assert answer(server, tools=tools(strict)) == ("", "", calls, "tool_calls")
    assert "maxLength" in server.tokenizer.decode(server.last_prompt)
    server.script("Nothing to do.")
    assert answer(server, tools=tools(strict)) == ("", "Nothing to do.", [], "stop")


@each_format
def test_history_has_the_shape_that_the_template_insists_on(scripted_server, name):
    calls = [{"id": f"call_{index}", "function": {"name": "wait", "arguments": '{"for": 7}'}} for index in range(2)]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "done"} for call in calls]
    messages = [*CHAT, *CHAT, {"role": "assistant", "tool_calls": calls}, *results]
    server = scripted_server(name)
    post_ok(server, CHAT_PATH, messages=messages, tools=tools(), max_tokens=1)
    assert server.tokenizer.decode(server.last_prompt).count('{"for": 7}') == 2


def test_deepseeks_string_attribute_settles_a_type_that_the_schema_leaves_open(scripted_server):
    server = scripted_server("deepseek dsml")
    calls = [("wait", {"text": "12", "number": 12})]
    server.script(MORE_FORMATS["deepseek dsml"].write("", "Is 1 < 2?", calls))
    assert answer(server, tools=tools()) == ("", "Is 1 < 2?", calls, "tool_calls")


def test_llamas_json_is_content_unless_it_names_a_tool(scripted_server):
    server = scripted_server("llama3")
    server.script('{"name": "Ada", "parameters": {}} is she')
    assert answer(server, tools=tools())[1:3] == ('{"name": "Ada", "parameters": {}} is she', [])


@pytest.mark.parametrize(
    "template", ["{{ tools }}<function=name>{}</function>", "<seed:tool_call><function=<parameter="]
)
def test_a_template_that_shares_a_tag_with_qwen_is_not_taken_for_it(template):
    assert ChatFormat(template, {}).tool_call_format is None


def test_kimis_declarations():
    properties = {
        "tags": {"type": "array", "items": {"$ref": "#/$defs/Tag"}, "default": []},
        "path": {"type": "string", "description": "Where.", "maxLength": 9},
    }
    parameters = {"properties": properties, "required": ["path"], "$defs": {"Tag": {"enum": ["a", 1]}}}
    assert declare_tools([{"function": {"name": "f", "description": "Does it.", "parameters": parameters}}]) == (
        '# Tools\n\n## functions\nnamespace functions {\ninterface Tag "a" | 1\n// Does it.\ntype f = (_: {\n'
        "  // Where.\n  // maxLength: 9\n  path: string,\n  // Default: []\n  tags?: Array<Tag>\n}) => any;\n}\n"
    )
