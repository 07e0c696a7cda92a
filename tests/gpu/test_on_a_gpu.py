"""What only a real GPU can show, beyond `raydec selftest`: loading, sizing the cache, and drafters from graphs."""

import pytest
import torch

from raydec import LLM, SamplingParams
from tests.checkpoints import FAMILIES
from tests.engine.test_same_tokens import essence
from tests.models.passes import TOKENS, our_logits, their_logits

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU")
SMALL = {"max_running": 4, "max_batch_tokens": 32}
OPTIONS = SamplingParams(max_tokens=30, seed=3, logprobs=1, logit_bias={3: 9, 4: 9}, presence_penalty=0.1)
PROMPTS = [TOKENS[:length] for length in (1, 40, 90, 90, 150)]


def assert_near(ours, theirs):
    """In the median row, since bf16 may tip a router towards another expert."""
    assert ((ours.cpu() - theirs).norm(dim=1) / theirs.norm(dim=1)).median() < 0.06


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_in_bf16(tiny, family):
    assert_near(our_logits(tiny(family), chunk=8, kernels="gpu", max_batch_tokens=8), their_logits(tiny(family)))


@pytest.mark.parametrize(
    "settings", [{"resident_tokens": 64}, {"quantize": "int4"}, {"kv_cache_dtype": "fp8"}], ids=str
)
def test_approximations_are_the_cpus(tiny, settings):
    ours, theirs = (
        our_logits(tiny("qwen3_moe"), chunk=8, kernels=each, max_batch_tokens=8, **settings) for each in ("gpu", "cpu")
    )
    assert_near(ours, theirs)


@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
def test_same_tokens_with_a_draft_model(tiny, family):
    plain = LLM(tiny(family), drafter="none", **SMALL)
    drafted = LLM(tiny(family), drafter=tiny(family, seed=1), depth=3, **SMALL).generate_batch(PROMPTS, OPTIONS)
    assert [essence(answer) for answer in drafted] == [essence(plain.generate(prompt, OPTIONS)) for prompt in PROMPTS]
    assert sum(answer.speculation.accepted for answer in drafted) > 0


@pytest.mark.parametrize("kind", ["dflash", "dspark", "eagle"])
def test_a_learned_drafters_logits(tiny, tmp_path, monkeypatch, kind):
    from tests.drafters.test_against_makers import MAKERS, compare, makers

    target = tiny(**makers.TARGET)
    compare(monkeypatch, target, tmp_path, MAKERS[kind](tmp_path, target), tolerance=0.3, max_running=4)
