"""Checks that need a real GPU and that `raydec selftest` doesn't cover: loading, sizing the cache, and drafters."""

import pytest
import torch

from raydec import LLM, SamplingParams
from tests.checkpoints import FAMILIES
from tests.engine.workload import output_of
from tests.models.passes import TOKENS, our_logits, their_logits

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU")]
SMALL_BATCHES = {"max_running": 4, "max_batch_tokens": 32}
SAMPLING = SamplingParams(max_tokens=30, seed=3, logprobs=1, logit_bias={3: 9, 4: 9}, presence_penalty=0.1)
PROMPTS = [TOKENS[:length] for length in (1, 40, 90, 90, 150)]


def assert_close_in_bf16(actual, expected):
    """Checks the median row's relative error, since in a few rows bf16 may make a router pick another expert."""
    relative_errors = (actual.cpu() - expected).norm(dim=1) / expected.norm(dim=1)
    assert relative_errors.median() < 0.06


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_match_transformers_in_bf16(tiny, family):
    logits = our_logits(tiny(family), chunk=8, kernels="gpu", max_batch_tokens=8)
    assert_close_in_bf16(logits, their_logits(tiny(family)))


@pytest.mark.parametrize(
    "settings", [{"resident_tokens": 64}, {"quantize": "int4"}, {"kv_cache_dtype": "fp8"}], ids=str
)
def test_approximate_settings_match_the_cpu(tiny, settings):
    def logits(kernels):
        return our_logits(tiny("qwen3_moe"), chunk=8, kernels=kernels, max_batch_tokens=8, **settings)

    assert_close_in_bf16(logits("gpu"), logits("cpu"))


@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
def test_a_draft_model_changes_no_token(tiny, family):
    plain = LLM(tiny(family), drafter="none", **SMALL_BATCHES)
    speculative = LLM(tiny(family), drafter=tiny(family, seed=1), depth=3, **SMALL_BATCHES)
    outputs = speculative.generate_batch(PROMPTS, SAMPLING)
    expected = [plain.generate(prompt, SAMPLING) for prompt in PROMPTS]
    assert list(map(output_of, outputs)) == list(map(output_of, expected))
    assert sum(output.speculation.accepted for output in outputs) > 0


@pytest.mark.parametrize("kind", ["dflash", "dspark", "eagle"])
def test_a_learned_drafter_matches_its_original_implementation(tiny, tmp_path, monkeypatch, kind):
    from tests.drafters import upstream
    from tests.drafters.logit_comparison import assert_logits_match
    from tests.drafters.upstream import DRAFTER_FORMATS

    target = tiny(**upstream.TARGET)
    assert_logits_match(
        monkeypatch, target, tmp_path, DRAFTER_FORMATS[kind](tmp_path, target), tolerance=0.3, max_running=4
    )
