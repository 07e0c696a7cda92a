"""Draws a deployment and a request from all of the features, and checks the promises that apply.

RAYDEC_COMBINATIONS multiplies the number of draws.
"""

import os
import random
import re
from concurrent.futures import ThreadPoolExecutor

from raydec.models.config import read_spec
from raydec.models.weights.source import locate
from tests.checkpoints import FAMILIES, WRAPPERS, edit_config
from tests.clients import client_of, gather
from tests.drafters import makers
from tests.models.quantized_checkpoints import CASES, save_quantized

_PATTERN = r'\{"id": [0-9]{2}, "words": "[a-h ]{70}"\}'
_FEW = dict.fromkeys(map(str, range(67, 72)), 9)  # letters, so that there is text to copy and a random drafter is lucky


def seeds(count):
    return range(count * int(os.environ.get("RAYDEC_COMBINATIONS", 1)))


def draw_deployment(chance: random.Random, tiny, folder):
    """A model's folder and its settings."""
    drafter = chance.choice(["ngram", "self", "other", "dflash", "eagle", "mtp"])
    family, quantizer = chance.choice([(family, None) for family in sorted(FAMILIES)] + list(CASES.values()))
    model = plain = tiny(WRAPPERS.get(family, family), hidden_size=64)  # drafters are made for the text model
    if drafter == "mtp":
        makers.make_mtp(model := str(folder), chance.choice(["deepseek_v3", "qwen3_5_text"]))
    elif quantizer:
        model = str(save_quantized(folder, family, quantizer)[0])
    if drafter == "dflash":
        makers.make_dflash(drafter := str(folder), plain, target_layer_ids=[0])
        edit_config(folder, num_target_layers=len(read_spec(locate(model)).layers))
    elif drafter == "eagle":
        makers.make_eagle(drafter := str(folder), plain, taps=[0, 1, 2])
    return model, {
        "drafter": {"self": model, "other": tiny("llama")}.get(drafter, drafter),
        **chance.choice([{}, {}, {"drafters": "copies=ngram"}]),
        "depth": chance.choice(["auto", 1, 3, 7]),
        "verifier": chance.choice(["coupled", "coupled", "coupled", "rejection"]),
        "quantize": chance.choice(["none", "int4"]),
        "kv_cache_dtype": chance.choice(["auto", "auto", "fp8"]),
        "kv_cache_tokens": chance.choice([192, 4096]),  # the first preempts
        "max_batch_tokens": chance.choice([7, 32, 512]),
    }


def draw_request(chance: random.Random):
    prompt = chance.choices(range(3, 300), k=chance.choice([1, 17, 70]))
    options = {
        "n": chance.choice([2, 3]),
        "temperature": chance.choice([0, 0.7, 1.5]),
        "stop": chance.choice([None, ["abcab", "ee e"]]),
        "presence_penalty": chance.choice([0, 0.4]),
        "echo": chance.choice([False, False, True]),
    }
    ending = chance.choice([{"guided_regex": _PATTERN}, {"ignore_eos": True}, {"min_tokens": 40}])
    extra = ending | chance.choice([{}, {"prediction": {"content": '{"id": 42, "words": "' + "abcde" * 14}}])
    fixed = {"prompt": prompt, "seed": chance.getrandbits(32), "max_tokens": 100, "logprobs": 1, "logit_bias": _FEW}
    return options | fixed | {"extra_body": extra}


def check_promises(server, settings, request, break_something):
    """`break_something` is called once a stream has begun, beside other traffic, with the prompt in the cache."""
    create = client_of(server).completions.create
    off = request["extra_body"] | {"speculation": {"max_depth": 0}}
    expected = gather([create(model=server.model, **request | {"extra_body": off})])
    with ThreadPoolExecutor() as pool:
        beside = pool.submit(create, model=server.model, **request)
        stream = create(model=server.model, **request, stream=True)
        chunks = [next(stream)]
        break_something()
        answers = [gather([*chunks, *stream]), gather([beside.result()])]
    for answer in answers:
        assert [len(reasons) for _, _, reasons in answer] == [1] * request["n"]
        if settings["verifier"] == "coupled" or not request["temperature"]:
            assert answer == expected
        if "guided_regex" in request["extra_body"] and not request["stop"]:
            assert all(re.search(f"{_PATTERN}$", text) for text, _, _ in answer)
