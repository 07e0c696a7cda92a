"""Each sampling option at each draft position, against transformers' processors and OpenAI's penalty formula."""

from dataclasses import replace

import pytest
import torch
from transformers import generation

from raydec import RequestError, SamplingParams
from raydec.core.scheduling.step_plan import SamplingInput
from raydec.worker.sampler import apply_logits_processors, sampling_filters
from raydec.worker.verify import verify
from raydec_kernels import load_kernels

KERNELS = load_kernels("cpu", 1)
VOCAB_SIZE = 50
PROMPT = [1, 2, 3]
OUTPUT = [3, 4, 4]
DRAFTS = [4, 9, 1, 9]


def sampling_input(sampling, drafts):
    history = PROMPT + OUTPUT
    return SamplingInput(
        sampling, choice=0, prompt_length=len(PROMPT), position=len(history), history=history, drafts=drafts
    )


def random_logits(num_rows):
    return torch.randn(num_rows, VOCAB_SIZE, generator=torch.Generator().manual_seed(0))


def expected_distribution(logits, output, sampling):
    """The distribution of the token after `output`, from one row of logits."""
    logits = logits.clone()
    for token, bias in sampling.logit_bias.items():
        logits[token] += bias
    history = torch.tensor([PROMPT + output])
    logits = generation.RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty))(history, logits[None])
    for token in set(output):
        logits[0, token] -= output.count(token) * sampling.frequency_penalty + sampling.presence_penalty
    if len(output) < sampling.min_tokens:
        logits[0, list(sampling.stop_token_ids)] = -torch.inf
    for warper in (
        generation.TemperatureLogitsWarper(float(sampling.temperature)),
        generation.TopKLogitsWarper(sampling.top_k or VOCAB_SIZE),
        generation.TopPLogitsWarper(sampling.top_p),
        generation.MinPLogitsWarper(sampling.min_p),
    ):
        logits = warper(history, logits)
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
def test_an_option_applies_at_every_draft_position(options):
    sampling = SamplingParams(seed=0, **options)
    logits = random_logits(len(DRAFTS) + 1)
    expected = [expected_distribution(row, OUTPUT + DRAFTS[:index], sampling) for index, row in enumerate(logits)]
    sampling_inputs = [sampling_input(sampling, DRAFTS)]
    apply_logits_processors(logits, sampling_inputs)
    torch.testing.assert_close(KERNELS.probabilities(logits, sampling_filters(sampling_inputs)), torch.stack(expected))


def test_logprobs_come_from_the_raw_logits():
    logits = random_logits(3)
    sampling = SamplingParams(seed=0, temperature=1e-30, logit_bias={7: 100}, logprobs=2)
    (output,) = verify(KERNELS, logits.clone(), [sampling_input(sampling, [7, 7])])
    assert output.tokens == [7, 7, 7]
    assert [logprob.value for logprob in output.logprobs] == pytest.approx(logits.log_softmax(1)[:, 7].tolist())
    assert [[token for token, _ in logprob.top] for logprob in output.logprobs] == logits.topk(2).indices.tolist()


def test_rejection_sampling_gives_the_targets_distribution_whatever_the_drafters():
    num_samples = 4000
    target = torch.tensor([0.5, 0.3, 0.15, 0.05])
    drafter = torch.tensor([0.1, 0.2, 0.3, 0.4])
    drafts = torch.multinomial(drafter, num_samples, replacement=True, generator=torch.Generator().manual_seed(0))
    sampling_inputs = [
        replace(sampling_input(SamplingParams(seed=seed), [draft]), draft_probabilities=drafter.numpy().tobytes())
        for seed, draft in enumerate(drafts.tolist())
    ]
    outputs = verify(KERNELS, target.log().repeat(2 * num_samples, 1), sampling_inputs)
    frequencies = torch.tensor([output.tokens[0] for output in outputs]).bincount() / num_samples
    acceptance_rate = sum(len(output.tokens) - 1 for output in outputs) / num_samples
    assert frequencies.tolist() == pytest.approx(target.tolist(), abs=0.03)
    assert acceptance_rate == pytest.approx(float(torch.minimum(target, drafter).sum()), abs=0.03)


@pytest.mark.parametrize(
    "options",
    [{"temperature": float("nan")}, {"top_k": 0.5}, {"top_p": 2}, {"max_tokens": 0}, {"stop": [""]}, {"seed": True}],
    ids=str,
)
def test_an_invalid_option_is_named_in_the_error(options):
    with pytest.raises(RequestError, match=f"^{next(iter(options))}: "):
        SamplingParams(**options)
