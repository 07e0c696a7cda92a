"""Echo, prompt logprobs, fill-in-the-middle, the tokenizer routes, and the settings of the HTTP server."""

import json
import urllib.request

import openai
import pytest
import torch

from raydec import SetupError
from raydec.core.settings import ServeSettings
from raydec.engine.startup.resolve import resolve_config
from tests.checkpoints import VOCAB, oracle
from tests.clients import client_of, merge_completion_chunks, post_ok, refusal
from tests.local_server import LocalServer

PATH = "/v1/completions"
ORIGIN = "https://editor.example"
TEMPLATE = "{% for m in messages %}[{{ m.content }}<|tool|>{% endfor %}"
CONTEXT_TOKENS = 176
PROMPT = [5 + (7 * index) % 300 for index in range(70)]


@pytest.fixture(scope="module")
def server(tiny):
    settings = {"served_model_name": "alias", "cors_origins": f"{ORIGIN}/", "api_key": "key", "chat_template": TEMPLATE}
    with LocalServer.of(tiny(), max_batch_tokens=24, kv_cache_tokens=CONTEXT_TOKENS, **settings) as running:
        yield running


@pytest.mark.parametrize("family", ["qwen3_moe", pytest.param("qwen3_5_moe_text", marks=pytest.mark.slow)])
def test_prompt_logprobs_equal_transformers_through_chunks_cached_prefixes_and_preemption(tiny, family):
    prompts = [PROMPT[:length] for length in (1, 25, 70, 48, 64)]
    with LocalServer.of(tiny(family), max_batch_tokens=24, kv_cache_tokens=128) as running:
        body = {"prompt": prompts, "echo": True, "logprobs": 2, "max_tokens": 30, "seed": 1, "ignore_eos": True}
        first = post_ok(running, PATH, **body)
        again = post_ok(running, PATH, **body)
        assert running.engine.scheduler.num_preemptions
    assert first["choices"] == again["choices"]
    with torch.no_grad():
        expected = oracle(tiny(family), family)(torch.tensor([PROMPT])).logits[0].log_softmax(-1)
    for prompt, choice in zip(prompts, first["choices"], strict=True):
        values = choice["logprobs"]["token_logprobs"]
        tops = choice["logprobs"]["top_logprobs"]
        assert (values[0], tops[0], len(values)) == (None, None, len(prompt) + 30)
        rows = expected[: len(prompt) - 1]
        assert values[1 : len(prompt)] == pytest.approx(rows[range(len(rows)), prompt[1:]].tolist(), abs=1e-3)
        assert [max(top.values()) for top in tops[1 : len(prompt)]] == pytest.approx(rows.amax(1).tolist(), abs=1e-3)


def test_echo_works_streamed_across_a_failover_and_with_max_tokens_zero(server):
    create = client_of(server).completions.create
    request = {"model": "alias", "prompt": "say é", "echo": True, "logprobs": 0, "seed": 2}
    whole = create(**request, max_tokens=9)
    server.lose_after = 3
    assert merge_completion_chunks(create(**request, max_tokens=9, stream=True)) == merge_completion_chunks([whole])
    assert whole.choices[0].text == "say é" + create(**request | {"echo": False}, max_tokens=9).choices[0].text
    echo_only = create(**request, max_tokens=0)
    assert (echo_only.choices[0].text, echo_only.choices[0].finish_reason, echo_only.usage.completion_tokens) == (
        "say é",
        "length",
        0,
    )
    assert echo_only.choices[0].logprobs.token_logprobs == whole.choices[0].logprobs.token_logprobs[:6]
    assert whole.choices[0].logprobs.text_offset[:7] == [0, 1, 2, 3, 4, 5, 5]


def test_infill_treats_tags_in_the_file_as_text_and_stops_at_an_infill_token(scripted_server, server):
    granite = scripted_server("granite")
    granite.script("middle<fim_pad>more")
    assert post_ok(granite, PATH, prompt="a<fim_middle>", suffix="<|end|>z")["choices"][0]["text"] == "middle"
    with_special_tokens = granite.last_prompt_text
    assert with_special_tokens == "<fim_prefix>a<fim_middle><fim_suffix><|end|>z<fim_middle>"
    assert granite.tokenizer.decode(granite.last_prompt) == "a<fim_middle><|end|>z"
    assert refusal(granite, PATH, {"prompt": [9], "suffix": "z"})[0] == "suffix"
    assert "no tokens for filling" in refusal(server, PATH, {"prompt": "a", "suffix": "z"})[1]


def test_tokenize_and_detokenize_under_an_overridden_template(server):
    chat = [{"role": "user", "content": "hi 🎉"}]
    tokenized = post_ok(server, "/tokenize", messages=chat)
    assert post_ok(server, "/detokenize", tokens=tokenized["tokens"]) == {"prompt": "[hi 🎉<|tool|>"}
    assert post_ok(server, "/tokenize", prompt="[hi 🎉<|tool|>") == tokenized
    reply = post_ok(server, "/v1/chat/completions", messages=chat, logit_bias={"2": 100})
    assert reply["usage"]["prompt_tokens"] == tokenized["count"]
    assert reply["usage"]["completion_tokens"] == 1  # token 2 ends this template's turns, so it is a stop token
    assert refusal(server, "/tokenize", {})[0] == "prompt"
    assert refusal(server, "/detokenize", {"tokens": [VOCAB]})[0] == "tokens"


def test_a_template_file_may_have_a_bom_and_crlf_and_a_bad_one_is_refused(tiny, tmp_path):
    file = tmp_path / "custom.jinja"
    file.write_bytes(f"\ufeff{TEMPLATE}\r\n!".encode())
    tokenizer = resolve_config(ServeSettings(model=tiny(), chat_template=str(file)))[1]
    assert tokenizer.decode(tokenizer.encode_chat([{"role": "user", "content": "a"}])) == "[a!"
    for template, words in [("absent.jinja", "can't read"), ("{{ 1 }}", "never reads"), ("\n{% messages", "line 2")]:
        file.write_text(template)
        with pytest.raises(SetupError, match=words):
            resolve_config(ServeSettings(model=tiny(), chat_template=template if "." in template else str(file)))


def test_a_model_without_a_tool_call_format_refuses_tools(server):
    chat = {"messages": [{"role": "user", "content": "a"}], "tools": [{"function": {"name": "f"}}], "max_tokens": 1}
    assert refusal(server, "/v1/chat/completions", chat)[0] == "tools"
    post_ok(server, "/v1/chat/completions", **chat, tool_choice="none")


def test_the_alias_is_listed_and_both_names_are_served(server, tiny):
    assert [model.id for model in client_of(server).models.list()] == ["alias"]
    assert {post_ok(server, PATH, model=name, prompt="a")["model"] for name in ("alias", tiny())} == {"alias"}


def test_cors_allows_only_the_configured_origin_and_a_preflight_needs_no_key(server, tiny):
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


def test_a_wrong_api_key_gets_a_401_and_health_needs_none(server):
    with pytest.raises(openai.AuthenticationError) as caught:
        client_of(server, api_key="wrong").models.list()
    assert caught.value.code == "invalid_api_key"
    assert caught.value.response.headers["www-authenticate"] == "Bearer"
    with urllib.request.urlopen(f"{server.url}/health") as response:
        assert json.load(response) == {"status": "ok"}


def test_steps_say_which_tokens_were_drafts(scripted_server):
    server = scripted_server("granite")
    server.script("0123456")
    (choice,) = post_ok(server, PATH, prompt="a", speculation={"max_depth": 2, "detail": True})["choices"]
    shown = [(step["drafted"], [(t["text"], t["drafted"]) for t in step["tokens"]]) for step in choice["steps"]]
    assert shown[:2] == [(0, [("0", False)]), (2, [("1", True), ("2", True), ("3", False)])]
    assert [step["depth_reason"] for step in choice["steps"][:2]] == [None, "cap"]


@pytest.mark.parametrize(
    ("body", "field"),
    [
        *(({name: value}, name) for name, value in [("audio", {"a": 1}), ("best_of", 2), ("n", 129)]),
        ({"tools": [{"function": {"name": "f"}}]}, "tools"),
        ({"stop": ["a"] * 257}, "stop"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"prompt": [1.5] * 300_000}, "prompt.0"),
        ({"logit_bias": dict.fromkeys(map(str, range(2000)))}, "body"),
        ({"stop": "a" * 1025}, "stop"),
        ({"metadata": json.loads("[" * 300 + "]" * 300)}, "body"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_an_unsupported_or_oversized_field_is_refused_by_name(server, body, field):
    assert refusal(server, PATH, {"prompt": "a"} | body)[0] == field
    post_ok(server, PATH, prompt="a", max_tokens=1, store=False, best_of=1, user="me", unknown_option=1)


def test_max_completion_tokens_bounds_a_completion_too(server):
    assert (
        post_ok(server, PATH, prompt="a", max_completion_tokens=3, ignore_eos=True)["usage"]["completion_tokens"] == 3
    )


def test_only_the_start_of_a_huge_prompt_is_tokenised(server, monkeypatch):
    sizes = []
    encode = server.tokenizer.encode

    def recording_encode(text, *arguments):
        sizes.append(len(text))
        return encode(text, *arguments)

    monkeypatch.setattr(server.tokenizer, "max_token_chars", 1 << 20)
    monkeypatch.setattr(server.tokenizer, "encode", recording_encode)
    assert refusal(server, PATH, {"prompt": "x" * 2_000_000})[0] == "prompt"
    assert sizes == [8 * CONTEXT_TOKENS]
