"""Prompts and sampling options for tests that compare the outputs of differently configured engines."""

import random
from dataclasses import replace

from raydec import SamplingParams
from tests.checkpoints import VOCAB

_rng = random.Random(0)
_COMMON_PREFIX = _rng.choices(range(3, VOCAB), k=40)
PROMPTS = [
    _COMMON_PREFIX[:num_shared] + _rng.choices(range(3, 9), k=num_own)
    for num_shared, num_own in [(0, 1), (40, 3), (40, 70), (17, 9)]
]

BASE = SamplingParams(max_tokens=60, ignore_eos=True, logprobs=2, seed=7)
_FEW_TOKENS = dict.fromkeys(range(3, 6), 12.0)  # makes the output repeat itself, so that n-gram drafts are accepted
GREEDY = replace(BASE, temperature=0)
GREEDY_REPETITIVE = replace(GREEDY, logit_bias=_FEW_TOKENS)
FILTERED = replace(BASE, temperature=0.8, top_k=20, top_p=0.9, min_p=0.02)
PENALIZED = replace(BASE, logit_bias=_FEW_TOKENS, presence_penalty=0.5, frequency_penalty=0.1, repetition_penalty=1.1)

# Every prompt with every set of options.
JOBS = [(prompt, sampling) for prompt in PROMPTS for sampling in (GREEDY, GREEDY_REPETITIVE, FILTERED, PENALIZED)]


def output_of(completion):
    """The parts of a completion that must not depend on speculation, batching or caching."""
    return completion.tokens, completion.logprobs, completion.text, completion.finish_reason


def outputs_of(completions):
    return [output_of(completion) for completion in completions]


def generate_together(llm, jobs=JOBS, **options):
    """Generates (prompt, sampling) pairs in one batch."""
    return llm.generate_batch([prompt for prompt, _ in jobs], [sampling for _, sampling in jobs], **options)


def draft_totals(completions):
    """Returns how many draft tokens were verified, and how many were accepted."""
    num_verified = sum(completion.speculation.drafted for completion in completions)
    num_accepted = sum(completion.speculation.accepted for completion in completions)
    return num_verified, num_accepted
