"""Draws a random deployment and request from all of the features, and checks batch invariance and failover on them.

RAYDEC_COMBINATIONS multiplies the number of draws.
"""

import os
import random
import re
from concurrent.futures import ThreadPoolExecutor

from raydec.models.config import read_spec
from raydec.models.weights.source import locate_model
from tests.checkpoints import FAMILIES, MULTIMODAL_FAMILIES, edit_config
from tests.clients import client_of, merge_completion_chunks
from tests.drafters import upstream
from tests.models.quantized_checkpoints import CASES, save_quantized

# The x-request-id of the stream that meets the fault.
STREAM_HEADER = "interrupted-stream"
_PATTERN = r'\{"id": [0-9]{2}, "words": "[a-h ]{70}"\}'
# Favours five letters, so that the output repeats enough for n-gram drafts, and a random drafter is sometimes right.
_LOGIT_BIAS = dict.fromkeys(map(str, range(67, 72)), 9)


def seeds(count):
    return range(count * int(os.environ.get("RAYDEC_COMBINATIONS", 1)))


def draw_deployment(rng: random.Random, tiny, folder):
    """Returns a model's folder, and the settings to serve it with. Any files that it needs are written to `folder`."""
    kind = rng.choice(["ngram", "self", "other", "dflash", "eagle", "mtp"])
    family, quantizer = rng.choice([(family, None) for family in sorted(FAMILIES)] + list(CASES.values()))
    text_model = tiny(MULTIMODAL_FAMILIES.get(family, family), hidden_size=64)  # learned drafters are made for this one
    model = text_model
    if kind == "mtp":
        model = str(folder)
        upstream.make_mtp(model, rng.choice(["deepseek_v3", "qwen3_5_text"]))
    elif quantizer:
        model = str(save_quantized(folder, family, quantizer)[0])

    drafter = kind
    if kind == "self":
        drafter = model
    elif kind == "other":
        drafter = tiny("llama")
    elif kind == "dflash":
        drafter = str(folder)
        upstream.make_dflash(drafter, text_model, target_layer_ids=[0])
        edit_config(folder, num_target_layers=len(read_spec(locate_model(model)).layers))
    elif kind == "eagle":
        drafter = str(folder)
        upstream.make_eagle(drafter, text_model, taps=[0, 1, 2])
    return model, {
        "drafter": drafter,
        **rng.choice([{}, {}, {"drafters": "copies=ngram"}]),
        "depth": rng.choice(["auto", 1, 3, 7]),
        "verifier": rng.choice(["coupled", "coupled", "coupled", "rejection"]),
        "quantize": rng.choice(["none", "int4", "int8"]),
        "activation_dtype": rng.choice(["auto", "auto", "bf16", "float32"]),
        "kv_cache_dtype": rng.choice(["auto", "auto", "bf16", "fp8"]),
        "kv_cache_tokens": rng.choice([192, 4096]),  # the smaller cache forces preemptions
        "max_batch_tokens": rng.choice([7, 32, 512]),
    }


def draw_request(rng: random.Random):
    """Returns the arguments of a completion request. Unless it meets a stop string, a choice has 40 tokens or more."""
    prompt = rng.choices(range(3, 300), k=rng.choice([1, 17, 70]))
    options = {
        "n": rng.choice([2, 3]),
        "temperature": rng.choice([0, 0.7, 1.5]),
        "stop": rng.choice([None, ["abcab", "ee e"]]),
        "presence_penalty": rng.choice([0, 0.4]),
        "echo": rng.choice([False, False, True]),
    }
    ending = rng.choice([{"guided_regex": _PATTERN}, {"ignore_eos": True}, {"min_tokens": 40}])
    prediction = rng.choice([{}, {"prediction": {"content": '{"id": 42, "words": "' + "abcde" * 14}}])
    return options | {
        "prompt": prompt,
        "seed": rng.getrandbits(32),
        "max_tokens": 100,
        "logprobs": 1,
        "logit_bias": _LOGIT_BIAS,
        "extra_body": ending | prediction,
    }


def check_output_survives(server, settings, request, fault):
    """Checks that speculation, other traffic, a cached prompt and a fault leave a request's output unchanged.

    `fault` is a context manager. It is entered before the stream is sent, and left once its first chunk has arrived.
    Returns the stream's id, with which the caller must check that the fault did reach it.
    """
    create = client_of(server).completions.create
    no_speculation = request["extra_body"] | {"speculation": {"max_depth": 0}}
    expected = merge_completion_chunks([create(model=server.model, **request | {"extra_body": no_speculation})])
    with ThreadPoolExecutor() as pool:
        with fault:
            concurrent = pool.submit(create, model=server.model, **request)
            stream = create(model=server.model, **request, stream=True, extra_headers={"x-request-id": STREAM_HEADER})
            first_chunk = next(stream)
        answers = [merge_completion_chunks([first_chunk, *stream]), merge_completion_chunks([concurrent.result()])]
    for answer in answers:
        assert [len(finish_reasons) for _, _, finish_reasons in answer] == [1] * request["n"]
        if settings["verifier"] == "coupled" or not request["temperature"]:  # rejection sampling draws other tokens
            assert answer == expected
        if "guided_regex" in request["extra_body"] and not request["stop"]:
            assert all(re.search(f"{_PATTERN}$", text) for text, _, _ in answer)
    return first_chunk.id
