"""Prompts read the same from every supported file format, and a bad row is reported with its line number."""

import json

import pytest

from raydec.core.errors import SetupError
from raydec.training.prompts import read_prompts

TEXTS = ['Café, "au lait"?', "two; more\u2028words"]
CHATS = [[{"role": "user", "content": text}] for text in TEXTS]


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


FILES = {
    "prompt.jsonl": jsonl({"id": 1, "Prompt": text} for text in TEXTS),
    "question.txt": "\n" + jsonl({"question": text, "answer": "no"} for text in TEXTS * 2) + "\n\n",
    "turns.jsonl": jsonl({"turns": [text, "and then?"]} for text in TEXTS),
    "openai.jsonl": jsonl({"messages": [*chat, {"role": "assistant", "content": "no"}]} for chat in CHATS),
    "parts.jsonl": jsonl([{"role": "user", "content": [{"type": "text", "text": text}]}] for text in TEXTS),
    "sharegpt.json": json.dumps(
        [{"conversations": [{"from": "human", "value": t}, {"from": "gpt", "value": "no"}]} for t in TEXTS], indent=2
    ),
    "strings.json": json.dumps(TEXTS),
    "chats.json": json.dumps(CHATS, indent=1),
    "wrapped.JSON": json.dumps({"name": "mine", "data": [{"prompt": text} for text in TEXTS]}),
    "commas.csv": 'id, Prompt \n1,"Café, ""au lait""?"\n,\n2,two; more\u2028words\n',
    "titled.csv": 'A "title,,\nMay; v2\n\nid,Prompt\n1,"Café, ""au lait""?"\n2,two; more\u2028words',
    "excel.csv": 'sep=;\nquestion;id\n"Café, ""au lait""?";1\n"two; more\u2028words";2',
    "tabs.tsv": 'id\ttext\n1\tCafé, "au lait"?\n2\ttwo; more\u2028words\n',
    "plain.txt": "\n\n".join(f"{text} " for text in TEXTS),
}


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r")])
@pytest.mark.parametrize("name", FILES)
def test_every_format_and_encoding_gives_the_same_prompts(tmp_path, name, encoding, newline):
    path = tmp_path / name
    path.write_text(FILES[name], encoding, newline=newline)
    assert [prompt.messages for prompt in read_prompts(path)] == CHATS


def test_a_conversation_is_kept_up_to_its_last_user_message(tmp_path):
    turns = [("system", "Be brief."), ("human", "a"), ("gpt", "b"), ("human", "c"), ("gpt", "d")]
    path = tmp_path / "a.jsonl"
    path.write_text(jsonl([{"conversations": [{"from": role, "value": text} for role, text in turns]}]))
    messages = [(message["role"], message["content"]) for message in read_prompts(path)[0].messages]
    assert messages == [("system", "Be brief."), ("user", "a"), ("assistant", "b"), ("user", "c")]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        (
            "a.jsonl",
            '{"prompt": "a"}\n\n{"prompt": "b\n{"promt": "c"}',
            "line 3: not valid JSON.*\n.*line 4: it has none",
        ),
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": 7}', "line 2: its prompt is neither"),
        ("a.jsonl", '{"messages": [{"role": "assistant", "content": "a"}]}', "line 1: it has no message from a user"),
        ("a.json", '[\n"a",\n{"prompt": ""}\n]', "line 3: it has none"),
        ("a.json", '[\n"a",\n"b"', "ends inside an array"),
        ("a.jsonl", '{"a":' * 100_000, "nested too deeply"),
        ("a.csv", 'prompt\n"a\nb"\nc, d\n', "line 4: it has 2 cells under 1 headings"),
        ("a.csv", 'prompt\na\n"b\nc\n', "line 3: its quotes don't match"),
        ("a.csv", "a\nb\n", "line 1: one of its first rows must name a column"),
        ("a.jsonl", "x\n" * 100, "line 5: .*\nand more$"),
    ],
    ids=range(10),
)
def test_a_bad_row_is_reported_with_its_line_number(tmp_path, name, text, message):
    path = tmp_path / name
    path.write_text(text)
    with pytest.raises(SetupError, match=message):
        read_prompts(path)
