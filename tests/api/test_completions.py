"""Echo, prompt logprobs, infill, tokenising, and the server's own settings."""

import json
import urllib.request

import pytest
import torch

from raydec import SetupError
from raydec.core.settings import ServeSettings
from raydec.engine.startup.resolve import resolve_config
from tests.checkpoints import VOCAB, oracle
from tests.clients import client_of, gather, post, refusal
from tests.local_server import LocalServer

PATH = "/v1/completions"
ORIGIN = "https://editor.example"
TEMPLATE = "{% for m in messages %}[{{ m.content }}<|tool|>{% endfor %}"
PROMPT = [5 + (7 * at) % 300 for at in range(70)]


@pytest.fixture(scope="module")
def server(tiny):
    own = {"served_model_name": "alias", "cors_origins": f"{ORIGIN}/", "api_key": "key", "chat_template": TEMPLATE}
    with LocalServer.of(tiny(), max_batch_tokens=24, kv_cache_tokens=176, **own) as running:
        yield running


def ask(server, path, **body):
    status, _, text = post(server, path, body)
    assert status == 200, text
    return json.loads(text)


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_moe_text"])
def test_prompt_logprobs_equal_transformers_through_chunks_cached_prefixes_and_preemption(tiny, family):
    prompts = [PROMPT[:length] for length in (1, 25, 70, 48, 64)]
    with LocalServer.of(tiny(family), max_batch_tokens=24, kv_cache_tokens=128) as running:
        body = {"prompt": prompts, "echo": True, "logprobs": 2, "max_tokens": 30, "seed": 1, "ignore_eos": True}
        first, again = ask(running, PATH, **body), ask(running, PATH, **body)
        assert running.engine.scheduler.preemptions
    assert first["choices"] == again["choices"]
    with torch.no_grad():
        expected = oracle(tiny(family), family)(torch.tensor([PROMPT])).logits[0].log_softmax(-1)
    for prompt, choice in zip(prompts, first["choices"], strict=True):
        values, tops = choice["logprobs"]["token_logprobs"], choice["logprobs"]["top_logprobs"]
        assert (values[0], tops[0], len(values)) == (None, None, len(prompt) + 30)
        rows = expected[: len(prompt) - 1]
        assert values[1 : len(prompt)] == pytest.approx(rows[range(len(rows)), prompt[1:]].tolist(), abs=1e-3)
        assert [max(top.values()) for top in tops[1 : len(prompt)]] == pytest.approx(rows.amax(1).tolist(), abs=1e-3)


def test_echo_streamed_across_a_failover_and_with_no_new_token(server):
    create = client_of(server).completions.create
    call = {"model": "alias", "prompt": "say é", "echo": True, "logprobs": 0, "seed": 2}
    whole = create(**call, max_tokens=9)
    server.lose_after = 3
    assert gather(create(**call, max_tokens=9, stream=True)) == gather([whole])
    assert whole.choices[0].text == "say é" + create(**call | {"echo": False}, max_tokens=9).choices[0].text
    only = create(**call, max_tokens=0)
    assert (only.choices[0].text, only.choices[0].finish_reason, only.usage.completion_tokens) == ("say é", "length", 0)
    assert only.choices[0].logprobs.token_logprobs == whole.choices[0].logprobs.token_logprobs[:6]
    assert whole.choices[0].logprobs.text_offset[:7] == [0, 1, 2, 3, 4, 5, 5]


def test_infill_keeps_the_files_text_as_text_and_stops_at_its_own_tokens(stage, server):
    granite = stage("granite")
    granite.say("middle<fim_pad>more")
    assert ask(granite, PATH, prompt="a<fim_middle>", suffix="<|end|>z")["choices"][0]["text"] == "middle"
    assert granite.tokenizer.decode(granite.prompt, True) == "<fim_prefix>a<fim_middle><fim_suffix><|end|>z<fim_middle>"
    assert granite.tokenizer.decode(granite.prompt) == "a<fim_middle><|end|>z"
    assert refusal(granite, PATH, {"prompt": [9], "suffix": "z"})[0] == "suffix"
    assert "no tokens for filling" in refusal(server, PATH, {"prompt": "a", "suffix": "z"})[1]


def test_tokenize_and_detokenize_under_an_overridden_template(server):
    chat = [{"role": "user", "content": "hi 🎉"}]
    got = ask(server, "/tokenize", messages=chat)
    assert ask(server, "/detokenize", tokens=got["tokens"]) == {"prompt": "[hi 🎉<|tool|>"}
    assert ask(server, "/tokenize", prompt="[hi 🎉<|tool|>") == got
    reply = ask(server, "/v1/chat/completions", messages=chat, logit_bias={"2": 100})
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (got["count"], 1)  # its turn's end
    assert refusal(server, "/tokenize", {})[0] == "prompt"
    assert refusal(server, "/detokenize", {"tokens": [VOCAB]})[0] == "tokens"


def test_a_template_file_as_people_save_it_and_ones_that_are_wrong(tiny, tmp_path):
    (file := tmp_path / "own.jinja").write_bytes(f"\ufeff{TEMPLATE}\r\n!".encode())
    tokenizer = resolve_config(ServeSettings(model=tiny(), chat_template=str(file)))[1]
    assert tokenizer.decode(tokenizer.encode_chat([{"role": "user", "content": "a"}])) == "[a!"
    for template, words in [("absent.jinja", "can't read"), ("{{ 1 }}", "never reads"), ("\n{% messages", "line 2")]:
        file.write_text(template)
        with pytest.raises(SetupError, match=words):
            resolve_config(ServeSettings(model=tiny(), chat_template=template if "." in template else str(file)))


def test_a_model_without_tool_markup_refuses_tools(server):
    chat = {"messages": [{"role": "user", "content": "a"}], "tools": [{"function": {"name": "f"}}], "max_tokens": 1}
    assert refusal(server, "/v1/chat/completions", chat)[0] == "tools"
    ask(server, "/v1/chat/completions", **chat, tool_choice="none")


def test_the_alias_is_listed_and_both_names_are_served(server, tiny):
    assert [model.id for model in client_of(server).models.list()] == ["alias"]
    assert {ask(server, PATH, model=name, prompt="a")["model"] for name in ("alias", tiny())} == {"alias"}


def test_cors_lets_in_the_named_origin_alone_and_its_preflight_needs_no_key(server, tiny):
    headers = {
        "Origin": ORIGIN,
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization",
    }
    with urllib.request.urlopen(urllib.request.Request(server.url + PATH, None, headers, method="OPTIONS")) as reply:
        assert reply.headers["access-control-allow-origin"] == ORIGIN
    for origin, allowed in ((ORIGIN, ORIGIN), ("https://other.example", None)):
        reply = client_of(server).models.with_raw_response.list(extra_headers={"Origin": origin})
        assert reply.headers.get("access-control-allow-origin") == allowed
    with pytest.raises(SetupError, match="origins such as"):
        ServeSettings(model=tiny(), cors_origins="editor.example")


def test_steps_say_which_tokens_were_drafts(stage):
    stage("granite").say("0123456")
    (choice,) = ask(stage("granite"), PATH, prompt="a", speculation={"max_depth": 2, "detail": True})["choices"]
    shown = [(step["drafted"], [(t["text"], t["drafted"]) for t in step["tokens"]]) for step in choice["steps"]]
    assert shown[:2] == [(0, [("0", False)]), (2, [("1", True), ("2", True), ("3", False)])]


@pytest.mark.parametrize(
    ("body", "field"),
    [
        *(({name: value}, name) for name, value in [("store", True), ("best_of", 2), ("bad_words", ["a"]), ("n", 129)]),
        ({"tools": [{"function": {"name": "f"}}]}, "tools"),
        ({"stop": ["a"] * 65}, "stop"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"prompt": [1.5] * 300_000}, "prompt"),
        ({"logit_bias": dict.fromkeys(map(str, range(2000)))}, "body"),
        ({"stop": "a" * 1025}, "stop"),
        ({"stream_options": {"include_obfuscation": True}}, "stream_options.include_obfuscation"),
        ({"metadata": json.loads("[" * 300 + "]" * 300)}, "body"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_cannot_be_honoured_or_is_past_a_limit_is_refused_by_name(server, body, field):
    assert refusal(server, PATH, {"prompt": "a"} | body)[0] == field
    ask(server, PATH, prompt="a", max_tokens=1, store=False, best_of=1, user="me", unknown_option=1)


def test_max_completion_tokens_bounds_a_completion_too(server):
    assert ask(server, PATH, prompt="a", max_completion_tokens=3, ignore_eos=True)["usage"]["completion_tokens"] == 3


def test_only_the_start_of_a_huge_prompt_is_tokenised(server, monkeypatch):
    sizes, real = [], server.tokenizer.encode
    monkeypatch.setattr(server.tokenizer, "longest_token", 1 << 20)
    monkeypatch.setattr(server.tokenizer, "encode", lambda text, *rest: sizes.append(len(text)) or real(text, *rest))
    assert refusal(server, PATH, {"prompt": "x" * 2_000_000})[0] == "prompt"
    assert sizes == [8 * 176]
