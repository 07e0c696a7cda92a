"""Each option at each drafted position, against transformers' processors and OpenAI's formula."""

import pytest
import torch
from transformers import generation

from raydec import RequestError, SamplingParams
from raydec.core.scheduling.step_plan import SamplingInput
from raydec.worker.sampler import apply_logits_processors, filters
from raydec.worker.verify import verify
from raydec_kernels import load_kernels

KERNELS = load_kernels("cpu", 1)
PROMPT, OUTPUT, DRAFTS = [1, 2, 3], [3, 4, 4], [4, 9, 1, 9]


def expected_row(logits, output, options):
    logits = logits.clone()
    for token, bias in options.logit_bias.items():
        logits[token] += bias
    seen = torch.tensor([PROMPT + output])
    logits = generation.RepetitionPenaltyLogitsProcessor(float(options.repetition_penalty))(seen, logits[None])
    for token in set(output):
        logits[0, token] -= output.count(token) * options.frequency_penalty + options.presence_penalty
    if len(output) < options.min_tokens:
        logits[0, list(options.stop_token_ids)] = -torch.inf
    for warper in (
        generation.TemperatureLogitsWarper(float(options.temperature)),
        generation.TopKLogitsWarper(options.top_k or 50),
        generation.TopPLogitsWarper(options.top_p),
        generation.MinPLogitsWarper(options.min_p),
    ):
        logits = warper(seen, logits)
    return logits[0].softmax(0)


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.4},
        {"top_k": 5},
        {"top_p": 0.7},
        {"min_p": 0.2},
        {"min_p": 1},
        {"logit_bias": {4: -100, 7: 3}},
        {"presence_penalty": 1.5},
        {"frequency_penalty": -0.7},
        {"repetition_penalty": 1.8},
        {"min_tokens": 5, "stop_token_ids": [0, 8]},
        {
            "temperature": 1.4,
            "top_k": 20,
            "top_p": 0.9,
            "min_p": 0.05,
            "repetition_penalty": 1.2,
            "presence_penalty": 1,
        },
    ],
    ids=str,
)
def test_an_option_acts_at_every_position(options):
    options = SamplingParams(seed=0, **options)
    logits = torch.randn(5, 50, generator=torch.Generator().manual_seed(0))
    expected = torch.stack([expected_row(logits[row], OUTPUT + DRAFTS[:row], options) for row in range(5)])
    draws = [SamplingInput(options, 0, 3, 6, PROMPT + OUTPUT, DRAFTS)]
    apply_logits_processors(logits, draws)
    torch.testing.assert_close(KERNELS.probabilities(logits, filters(draws)), expected)


def test_logprobs_are_the_targets_own_before_any_option():
    logits = torch.randn(3, 50, generator=torch.Generator().manual_seed(0))
    options = SamplingParams(seed=0, temperature=1e-30, logit_bias={7: 100}, logprobs=2)
    (outcome,) = verify(KERNELS, logits.clone(), [SamplingInput(options, 0, 3, 3, [], [7, 7])])
    assert outcome.tokens == [7, 7, 7]
    assert [entry.value for entry in outcome.logprobs] == pytest.approx(logits.log_softmax(1)[:, 7].tolist())
    assert [[token for token, _ in entry.top] for entry in outcome.logprobs] == logits.topk(2).indices.tolist()


@pytest.mark.parametrize(
    "options",
    [{"temperature": float("nan")}, {"top_k": 0.5}, {"top_p": 2}, {"max_tokens": 0}, {"stop": [""]}, {"seed": True}],
    ids=str,
)
def test_a_bad_option_is_named(options):
    with pytest.raises(RequestError, match=f"^{next(iter(options))}: "):
        SamplingParams(**options)
