"""vLLM's extensions, on a real engine whose drafter is the target itself."""

import itertools

import pytest
import torch

from tests.checkpoints import oracle, save_model
from tests.clients import client_of, post_ok, refusal
from tests.local_server import LocalServer

PATH = "/v1/completions"
PROMPT = [5 + (7 * index) % 300 for index in range(20)]
TEMPLATE = "{% for d in documents or [] %}{{ d.text }}{% endfor %}{{ messages[-1].content }}"
CHAT = [{"role": "user", "content": "go on"}]


@pytest.fixture(scope="module")
def server(tiny):
    with LocalServer.of(tiny(), drafter=tiny(), depth=4, chat_template=TEMPLATE, max_model_len=128) as running:
        yield running


def tokens_of(server, **body):
    """They must be the same without speculation, across a failover."""
    body = {"prompt": PROMPT, "seed": 1, "max_tokens": 60, "return_token_ids": True} | body
    reply = post_ok(server, PATH, **body)
    assert reply["speculation"]["accepted"] == reply["speculation"]["drafted"] > 0
    server.lose_after = 20
    assert post_ok(server, PATH, **body, speculation={"max_depth": 0})["choices"] == reply["choices"]
    return reply["choices"][0]["token_ids"]


def test_allowed_tokens_and_bad_words_hold_at_every_drafted_position(server):
    a, b, c = allowed = server.tokenizer.encode("XYZ", add_special_tokens=False)
    pairs = set(itertools.pairwise(tokens_of(server, allowed_token_ids=allowed)))
    assert {(a, b), (a, c)} <= pairs <= set(itertools.product(allowed, allowed))
    pairs = set(itertools.pairwise(tokens_of(server, allowed_token_ids=allowed, bad_words=["XY", "Z"])))
    assert pairs <= {(a, a), (b, a), (b, b)}
    assert refusal(server, PATH, {"prompt": "a", "allowed_token_ids": [c, 10**6]})[0] == "allowed_token_ids"


def test_a_grammar_wins_where_bad_words_would_leave_no_token(server):
    assert post_ok(server, PATH, prompt="a", guided_regex="xy", bad_words=["x"])["choices"][0]["text"] == "xy"


def test_prompt_logprobs_and_their_ranks_equal_transformers(server, tiny):
    (choice,) = post_ok(server, PATH, prompt=PROMPT, prompt_logprobs=2, logprobs=4, max_tokens=2)["choices"]
    with torch.no_grad():
        expected = oracle(tiny())(torch.tensor([PROMPT])).logits[0].log_softmax(-1)
    assert choice["prompt_logprobs"][0] is None
    assert len(choice["logprobs"]["tokens"]) == 2
    for token, row, entry in zip(PROMPT[1:], expected, choice["prompt_logprobs"][1:], strict=False):
        order = row.argsort(descending=True).tolist()
        assert {int(key): each["rank"] for key, each in entry.items()} == {
            each: order.index(each) + 1 for each in (token, *order[:2])
        }
        assert entry[str(token)]["logprob"] == pytest.approx(float(row[token]), abs=1e-3)


def test_a_chat_has_its_prompts_fields_once_beside_its_choices(server):
    extra = {"return_token_ids": True, "prompt_logprobs": 0, "documents": [{"text": "Known. "}], "ignore_eos": True}
    request = {"model": server.model, "messages": CHAT, "max_tokens": 12, "seed": 1, "extra_body": extra}
    whole = client_of(server).chat.completions.create(**request)
    assert server.tokenizer.decode(whole.prompt_token_ids) == "Known. go on"
    assert len(whole.prompt_logprobs) == len(whole.prompt_token_ids)
    first, *later = client_of(server).chat.completions.create(**request, stream=True)
    assert first.prompt_token_ids == whole.prompt_token_ids
    assert not any(hasattr(chunk, "prompt_token_ids") for chunk in later)
    assert [token for chunk in (first, *later) for token in chunk.choices[0].token_ids] == whole.choices[0].token_ids


@pytest.mark.parametrize(("limit", "num_kept"), [(10, 10), (-1, 120)])
def test_a_prompt_can_be_truncated_to_its_end(server, limit, num_kept):
    prompt = PROMPT * 10
    reply = post_ok(server, PATH, prompt=prompt, truncate_prompt_tokens=limit, max_tokens=8, return_token_ids=True)
    assert reply["choices"][0]["prompt_token_ids"] == prompt[-num_kept:]


def test_stop_strings_and_special_tokens_can_be_kept(scripted_server):
    server = scripted_server("granite")
    server.script("a<fim_pad>b, c")

    def text(**body):
        return post_ok(server, PATH, prompt="x", **body)["choices"][0]["text"]

    assert text(stop=",", include_stop_str_in_output=True) == "ab,"
    assert text(skip_special_tokens=False) == "a<fim_pad>b, c"
    assert text(skip_special_tokens=False, stop="<fim_pad>") == "a"
    assert text(skip_special_tokens=False, include_stop_str_in_output=True) == "a<fim_pad>b, c<|end|>"
    assert refusal(server, "/v1/chat/completions", {"messages": CHAT, "documents": [{"text": "a"}]})[0] == "documents"


def test_generation_config_gives_the_defaults_of_what_a_request_leaves_out(tmp_path):
    save_model(tmp_path, "llama")
    (tmp_path / "generation_config.json").write_text('{"top_k": 1, "top_p": null}')
    body = {"prompt": PROMPT, "n": 4, "seed": 1}

    def num_texts(server, **more):
        return len({choice["text"] for choice in post_ok(server, PATH, **body, **more)["choices"]})

    with LocalServer.of(str(tmp_path)) as server:
        assert (num_texts(server), num_texts(server, top_k=0)) == (1, 4)
    with LocalServer.of(str(tmp_path), generation_config="none") as server:
        assert num_texts(server) == 4
