"""`raydec batch`, against a server that is running and against one of its own."""

import json
import subprocess
import sys

import pytest
from openai.types.chat import ChatCompletion
from typer.testing import CliRunner

from loadtests.server import free_port, wait_for
from raydec import LLM, SamplingParams, SetupError
from raydec.batch.files import open_output
from raydec.cli.main import app
from tests.local_server import LocalServer

CHAT = [{"role": "user", "content": "Café?"}]


def row(custom_id, url="/v1/chat/completions", **body):
    body = {"messages": CHAT, "max_tokens": 4, "seed": 1} | body
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body}, ensure_ascii=False)


def results_in(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture(scope="module")
def server(tiny):
    with LocalServer.of(tiny(), api_key="key", max_running=2, max_queue=40) as running:
        yield running


@pytest.fixture
def run(server, tmp_path):
    def run_batch(lines, *more, encoding="utf-8"):
        (tmp_path / "in.jsonl").write_text("\r\n".join(lines), encoding)
        files = ["-i", tmp_path / "in.jsonl", "-o", tmp_path / "out.jsonl"]
        arguments = ["batch", *map(str, files), "--url", server.url, "--api-key", "key", *more]
        return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout, results_in(tmp_path / "out.jsonl")

    return run_batch


def test_a_bad_row_fails_alone(run):
    good = [row("a", stream=True), row("b", "/v1/responses", input="a", max_output_tokens=2), row("c", "/v1/messages")]
    bad = [row("hot", temperature=9), '{"custom_id": "cut", "body": {', row("a", seed=2), row("e", "/v1/embeddings")]
    output, results = run([good[0], *bad, "", *good[1:]], encoding="utf-16")
    assert output.startswith("3 of 7 rows answered, 4 failed")
    responses = {each["custom_id"]: each["response"] for each in results if each["response"]}
    assert {key: each["status_code"] for key, each in responses.items()} == {"a": 200, "b": 200, "c": 200, "hot": 400}
    ChatCompletion.model_validate(responses["a"]["body"])
    assert [each["error"]["message"][:7] for each in results if each["error"]] == ["line 3:", "line 4:", "line 5:"]


def test_a_second_run_keeps_whole_answers_and_tries_the_rest_again(run, tmp_path):
    _, first = run([row("a"), row("b"), row("c", top_p=7)], "--concurrency", "1")
    lines = (tmp_path / "out.jsonl").read_bytes().splitlines(keepends=True)
    (tmp_path / "out.jsonl").write_bytes(lines[0] + lines[2] + lines[1][:60])  # as a kill would leave it
    _, second = run([row("a"), row("b"), row("c")], "--concurrency", "1")
    assert [(each["custom_id"], each["response"]["status_code"]) for each in second] == [(key, 200) for key in "abc"]
    assert second[0] == first[0]
    assert second[1]["response"]["body"]["choices"] == first[1]["response"]["body"]["choices"]


def test_an_output_that_holds_anything_else_is_left_alone(run, tmp_path):
    run([row("a")])
    for content, words in (((tmp_path / "out.jsonl").read_text(), "input doesn't have"), (row("a"), "not a batch's")):
        (tmp_path / "out.jsonl").write_text(content)
        with pytest.raises(SetupError, match=words):
            run([row("a", seed=2)])
        assert (tmp_path / "out.jsonl").read_text() == content
    (tmp_path / "out.jsonl").unlink()
    with open_output(tmp_path / "out.jsonl", []), pytest.raises(SetupError, match="another batch"):
        run([row("a")])


def test_a_mistake_that_every_row_would_meet_stops_the_run(run):
    for more, words in ((["--api-key", "no"], "401"), (["--url", f"127.0.0.1:{free_port()}"], "no raydec server")):
        with pytest.raises(SetupError, match=words):
            run([row("a")], *more)
    with pytest.raises(SetupError, match="no request to send; line 1"):
        run(["just a prompt"])


@pytest.mark.slow
def test_it_starts_a_server_of_any_layout_and_resumes_after_a_kill(tiny, tmp_path):
    rows = [row(str(seed), seed=seed, max_tokens=30, return_token_ids=True) for seed in range(24)]
    (tmp_path / "in.jsonl").write_text("\n".join(rows), "utf-8")
    output = tmp_path / "out.jsonl"
    command = [sys.executable, "-m", "raydec", "batch", tiny(), "-i", tmp_path / "in.jsonl", "-o", output, "--pp", "2"]
    with subprocess.Popen([*command, "--concurrency", "1"], stderr=subprocess.DEVNULL) as first:
        try:
            wait_for(lambda: output.exists() and b"\n" in output.read_bytes(), "the first answer")
        finally:
            first.kill()
    kept = output.read_text().splitlines()
    assert len(kept) < len(rows)
    second = subprocess.run(command, capture_output=True, text=True)
    assert second.stdout.startswith("24 of 24 rows answered, 0 failed"), second.stderr
    assert output.read_text().startswith(kept[0])
    tokens = {
        int(each["custom_id"]): each["response"]["body"]["choices"][0]["token_ids"] for each in results_in(output)
    }
    expected = LLM(tiny()).generate_batch([CHAT] * 24, [SamplingParams(seed=seed, max_tokens=30) for seed in range(24)])
    assert tokens == {seed: each.tokens for seed, each in enumerate(expected)}
