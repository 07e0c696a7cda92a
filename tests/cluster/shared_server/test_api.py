"""The OpenAI API through the whole cluster: proxy, router, replica, rank and drafter."""

import json
import re
import subprocess
import sys

import openai
import pytest

from loadtests.server import wait_for
from raydec import LLM, SamplingParams
from tests.checkpoints import VOCAB
from tests.clients import merge_completion_chunks, post
from tests.openai_schemas import check, check_stream

CHAT = [{"role": "user", "content": "hello 🎉"}]
NO_SPECULATION = {"speculation": {"max_depth": 0}}


def test_chat_gives_the_same_tokens_as_the_python_api_streamed_or_not(server, client):
    expected = LLM(server.model, drafter="none").generate(CHAT, SamplingParams(seed=5, max_tokens=40, logprobs=2))
    request = {
        "model": server.model,
        "messages": CHAT,
        "seed": 5,
        "max_tokens": 40,
        "logprobs": True,
        "top_logprobs": 2,
    }
    response = client.chat.completions.create(**request)
    (choice,) = response.choices
    assert (choice.message.content, choice.finish_reason) == (expected.text, expected.finish_reason)
    assert [entry.logprob for entry in choice.logprobs.content] == [entry.value for entry in expected.logprobs]
    assert response.usage.prompt_tokens == expected.prompt_tokens
    assert response.usage.completion_tokens == len(expected.tokens)
    assert response.speculation["acceptance_length"] > 4

    *chunks, last = client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True})
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected.text
    assert [entry for chunk in chunks for entry in chunk.choices[0].logprobs.content] == choice.logprobs.content
    assert (last.choices, last.speculation) == ([], response.speculation)
    assert last.usage.prompt_tokens_details.cached_tokens == 16


def test_only_requests_with_the_same_cache_salt_share_a_prefix(server, client):
    def cached_tokens(salt):
        prompt = list(range(40, 80))
        response = client.completions.create(
            model=server.model, prompt=prompt, max_tokens=1, extra_body={"cache_salt": salt}
        )
        return response.usage.prompt_tokens_details.cached_tokens

    assert [cached_tokens(salt) for salt in ("a", "b", None, "a", "é" * 5000, "")] == [0, 0, 0, 32, 0, 32]


def test_a_request_may_lower_its_depth(server, client):
    request = {"model": server.model, "prompt": [5, 6, 7], "max_tokens": 31, "temperature": 0}
    responses = [
        client.completions.create(**request, extra_body={"speculation": {"max_depth": depth}, "ignore_eos": True})
        for depth in (0, 2, 50)
    ]
    assert len({response.choices[0].text for response in responses}) == 1
    assert [response.speculation for response in responses] == [
        {"steps": 30, "drafted": 0, "accepted": 0, "acceptance_length": 1},
        {"steps": 10, "drafted": 20, "accepted": 20, "acceptance_length": 3},
        {"steps": 6, "drafted": 24, "accepted": 24, "acceptance_length": 5},
    ]


def test_seeded_choices_differ_from_each_other_are_reproducible_and_count_the_prompt_once(server, client):
    request = {"model": server.model, "prompt": "abc", "n": 4, "seed": 1, "stop": "d", "max_tokens": 60, "logprobs": 0}
    response = client.completions.create(**request, extra_body=NO_SPECULATION)
    assert merge_completion_chunks(client.completions.create(**request, stream=True)) == merge_completion_chunks(
        [response]
    )
    assert len({choice.text for choice in response.choices}) == 4
    assert response.usage.prompt_tokens == 2
    assert response.usage.completion_tokens == sum(len(choice.logprobs.tokens) for choice in response.choices)


def test_several_prompts_in_one_request(server, client):
    request = {"model": server.model, "temperature": 0}
    both = client.completions.create(prompt=["one", "two"], **request)
    separate = [client.completions.create(prompt=text, **request) for text in ("one", "two")]
    assert merge_completion_chunks([both]) == [merge_completion_chunks([response])[0] for response in separate]


@pytest.mark.parametrize(
    ("path", "body", "field"),
    [
        *(("completions", {"prompt": prompt}, "prompt") for prompt in ("", [], [[]], [VOCAB], [-1], None, [5] * 32768)),
        ("completions", {"prompt": "a" * 2_000_000}, "prompt"),
        ("completions", {"prompt": "a", "top_k": 0.5}, "top_k"),
        ("completions", {"prompt": "a", "temperature": float("nan")}, "temperature"),
        ("completions", {"prompt": "a", "max_tokens": -2}, "max_tokens"),
        ("completions", {"prompt": "a", "seed": 2**70}, "seed"),
        ("completions", {"prompt": "a", "n": -1}, "n"),
        ("completions", {"prompt": "a", "stop": [7]}, "stop.0"),
        ("completions", {"prompt": "a", "logit_bias": {"word": 1}}, "logit_bias"),
        ("completions", {"prompt": "a", "logit_bias": {"9999": 1}}, "logit_bias"),
        ("completions", {"prompt": "a", "stop_token_ids": [2**65]}, "stop_token_ids"),
        ("completions", {"prompt": "a", "speculation": {"max_depth": -1}}, "speculation.max_depth"),
        ("completions", {"prompt": "a", "speculation": {"acceptance": 4}}, "speculation.acceptance"),
        ("completions", b"{not json", "body"),
        ("completions", b"[]", "body"),
        ("chat/completions", {}, "messages"),
        ("chat/completions", {"messages": []}, "messages"),
        ("chat/completions", {"messages": [{"role": "wizard", "content": "a"}]}, "messages.0.role"),
        (
            "chat/completions",
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "messages.0.content",
        ),
        ("chat/completions", {"messages": CHAT, "top_logprobs": 21}, "top_logprobs"),
        ("chat/completions", {"messages": CHAT, "chat_template": "x"}, "chat_template"),
    ],
    ids=lambda value: str(value)[:50],
)
def test_a_bad_request_names_its_field_and_the_next_is_served(server, path, body, field):
    status, _, text = post(server, f"/v1/{path}", body)
    error = json.loads(text)["error"]
    assert (status, error["param"], error["type"]) == (400, field, "invalid_request_error")
    assert field in error["message"]
    assert post(server, "/v1/completions", {"prompt": "a", "max_tokens": 2})[0] == 200


@pytest.mark.parametrize(
    "extreme",
    [
        {"temperature": 1e-30},
        {"top_p": 0},
        {"top_k": 2**62},
        {"seed": 2**64 - 1},
        {"seed": -1},
        {"logit_bias": {"7": 100}, "repetition_penalty": 0.01},
        {"speculation": {"max_depth": 2**80}},
        {"stop_token_ids": list(range(VOCAB)), "min_tokens": 3},
    ],
    ids=lambda value: str(value)[:40],
)
def test_extreme_but_valid_options_are_served(server, extreme):
    assert post(server, "/v1/completions", {"prompt": "a", "max_tokens": 12, "logprobs": 1} | extreme)[0] == 200
    assert server.metric("failovers_total") == 0


def test_an_oversized_body_is_refused(server):
    assert post(server, "/v1/completions", b" " * (17 << 20))[0] == 413


def test_the_model_list_has_only_the_served_model(server, client):
    assert [model.id for model in client.models.list()] == [server.model]
    with pytest.raises(openai.NotFoundError, match="is not served here"):
        client.completions.create(model="another", prompt="a")


def test_status_lists_the_rank_and_drafter_processes(server):
    (replica,) = server.replicas("ready")
    pids = [process["pid"] for process in replica["ranks"] + replica["drafters"]]
    assert len(set(pids)) == 2
    assert set(pids) < {process.pid for process in server.processes()}


@pytest.mark.slow
def test_the_status_command_shows_the_replica_once_or_repeatedly(server):
    (replica,) = server.replicas("ready")
    command = [sys.executable, "-m", "raydec", "status", "--url", server.url, "--api-key", server.api_key]
    table = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert str(replica["ranks"][0]["pid"]) in table
    with subprocess.Popen([*command, "--watch", "--json"], stdout=subprocess.PIPE) as watch:
        refreshes = [json.loads(watch.stdout.readline()) for _ in range(2)]
        watch.terminate()
    assert [status["replicas"][0]["id"] for status in refreshes] == [replica["id"]] * 2


def test_responses_fit_openais_schemas(server):
    chat = {"messages": CHAT, "max_tokens": 9, "logprobs": True, "top_logprobs": 2}
    check("CreateChatCompletionResponse", post(server, "/v1/chat/completions", chat)[2])
    check("CreateCompletionResponse", post(server, "/v1/completions", {"prompt": "a", "logprobs": 1})[2])
    check("ListModelsResponse", server.get("/v1/models"))
    check("ErrorResponse", post(server, "/v1/completions", {})[2])
    stream = post(server, "/v1/chat/completions", chat | {"stream": True, "stream_options": {"include_usage": True}})[2]
    check_stream("CreateChatCompletionStreamResponse", stream)


def test_a_grammar_a_predicted_output_and_prompt_logprobs_work_together(server, client):
    request = {"model": server.model, "prompt": "abc", "seed": 3, "max_tokens": 60, "echo": True, "logprobs": 1}
    pattern = {"guided_regex": "[a-h]{9} and the rest is forced"}
    (expected,) = client.completions.create(**request, extra_body=pattern | NO_SPECULATION).choices
    prediction = {"prediction": {"content": expected.text[3:]}}
    response = client.completions.create(**request, extra_body=pattern | prediction)
    assert response.choices == [expected]
    assert re.fullmatch("abc" + pattern["guided_regex"], expected.text)
    assert response.speculation["acceptance_length"] > 2
    assert response.usage.completion_tokens_details.accepted_prediction_tokens > 15
    assert expected.logprobs.token_logprobs[0] is None
    assert len(expected.logprobs.token_logprobs) == response.usage.total_tokens


def test_every_response_has_one_request_id_and_the_log_has_it(server, client):
    request = {"model": server.model, "prompt": "a", "max_tokens": 2}
    assert client.completions.create(**request, extra_headers={"X-Request-ID": "mine-1"})._request_id == "mine-1"
    for body in (request, request | {"stream": True}, {}):
        assert len(post(server, "/v1/completions", body)[1].get_all("x-request-id")) == 1
    wait_for(lambda: any(line.get("x_request_id") == "mine-1" for line in server.events("request")), "its log line")
