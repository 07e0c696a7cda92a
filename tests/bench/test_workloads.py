"""Reading a benchmark's prompts from a file, and selecting workloads."""

import json

import pytest

from raydec import SetupError
from raydec.bench.workloads import BUILT_IN_PROMPTS, read_workloads, select_workloads

TEXTS = ["Où est la gare ?", 'Say "yes"']
EXPECTED = [[{"role": "user", "content": text}] for text in TEXTS]
JSON_LINES = "\n".join(json.dumps({"prompt": text}, ensure_ascii=False) for text in TEXTS)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.txt", "\r\n\r\n".join(TEXTS).encode("utf-8-sig")),
        ("p.txt", "\n".join(TEXTS).encode("cp1252")),
        ("p.jsonl", JSON_LINES.encode("utf-16")),
        ("p.txt", (JSON_LINES + "\n\n").replace("prompt", "Question").encode()),
        ("p.csv", "\n".join(["Prompt", *TEXTS]).encode()),
        ("p.JSON", json.dumps(TEXTS).encode()),
        ("p.json", json.dumps([{"messages": chat} for chat in EXPECTED], indent=2).encode()),
        ("p.jsonl", "".join(json.dumps({"turns": [text, "more"]}, indent=1) for text in TEXTS).encode()),
    ],
)
def test_prompts_are_read_from_each_format_and_encoding(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert read_workloads(tmp_path / name) == {"custom": EXPECTED}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.jsonl", JSON_LINES + '\n{"prompt": ', "line 3: not valid JSON"),
        ("p.jsonl", JSON_LINES + '\n\n{"answer": 4}', "line 4: no prompt here"),
        ("p.txt", " \n", "holds no prompts"),
        ("p.csv", "hello\nthere", "must name a column"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(SetupError, match=message):
        read_workloads(tmp_path / name)


def test_mixed_interleaves_the_workloads():
    workloads = read_workloads(BUILT_IN_PROMPTS)
    assert list(select_workloads(workloads, [])) == ["editing", "code", "maths", "chat"]
    assert select_workloads(workloads, ["Mixed"])["mixed"][:4] == [prompts[0] for prompts in workloads.values()]
    with pytest.raises(SetupError, match="no workload 'poetry'"):
        select_workloads(workloads, ["poetry"])
