"""Both verifiers give the target's distribution, through the real drafter and the real gate."""

import itertools
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from scipy.stats import chisquare

from raydec import LLM, SamplingParams
from raydec.core.speculation.gate import AdaptiveGate
from raydec.core.speculation.proposal import DraftBudget

ALPHABET, PROMPT, LENGTH, SAMPLES = [10, 11, 12], [20, 21, 22], 4, 6000
OPTIONS = SamplingParams(max_tokens=LENGTH, logit_bias=dict.fromkeys(ALPHABET, 40))


@pytest.fixture(scope="module")
def exact(tiny):
    """The chance of each answer, from transformers."""
    answers = list(itertools.product(range(len(ALPHABET)), repeat=LENGTH))
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny(), dtype=torch.float32)
    logits = model(torch.tensor([PROMPT + [ALPHABET[i] for i in answer] for answer in answers])).logits.detach()
    steps = logits[:, len(PROMPT) - 1 : -1, ALPHABET].double().softmax(-1)
    chances = steps.gather(2, torch.tensor(answers)[..., None]).prod(1)[:, 0].tolist()
    return {tuple(ALPHABET[i] for i in answer): chance for answer, chance in zip(answers, chances, strict=True)}


class KnifeEdgeGate(AdaptiveGate):
    """The real ranking and admission, at a fixed price that admits about half of the drafts."""

    def __init__(self, llm):
        vars(self).update(vars(llm._engine.gate))
        self.step_cost.predict = lambda work, experts=None: 0.55 * work.tokens + 0.45 * work.sequences

    def _efforts(self, name, decoding, eligible, plain):
        return {sequence.id: DraftBudget() for sequence in eligible}

    def observe(self, step_record):
        pass


class PeekingGate(KnifeEdgeGate):
    """Biased: verifies a draft only when the drafter thought the token that it drew likely."""

    def select_drafts(self, decoding, proposals, prefill):
        drawn = [p for p in proposals if p.probabilities]
        return {p.request_id: p for p in drawn if np.frombuffer(p.probabilities, np.float32)[p.tokens[0]] > 0.5}


def sample(tiny, exact, verifier, gate):
    """The p-value of the answers, and the share of their first drafts' room that was verified and accepted."""
    llm = LLM(tiny(), drafter=tiny("llama"), verifier=verifier, max_running=16)
    llm._engine.gate = gate(llm)
    answers = []
    for first in range(0, SAMPLES, 200):
        answers += llm.generate_batch([PROMPT] * 200, [replace(OPTIONS, seed=first + i) for i in range(200)])
    counts = Counter(tuple(done.tokens) for done in answers)
    common = [answer for answer, chance in exact.items() if chance * SAMPLES >= 5]
    observed, expected = [counts[answer] for answer in common], [exact[answer] * SAMPLES for answer in common]
    assert len(common) > 20
    pooled = chisquare([*observed, SAMPLES - sum(observed)], [*expected, SAMPLES - sum(expected)])
    return pooled.pvalue, [done.speculation for done in answers]


@pytest.mark.parametrize("verifier", ["coupled", "rejection"])
def test_gated_speculation_is_unbiased(tiny, exact, verifier):
    p_value, counts = sample(tiny, exact, verifier, KnifeEdgeGate)
    assert p_value > 0.001
    assert len({count.drafted for count in counts}) > 2, "the gate didn't vary the depth"
    assert SAMPLES / 10 < sum(count.accepted for count in counts) < 0.9 * sum(count.drafted for count in counts)


def test_the_same_test_fails_a_gate_that_peeks_at_the_drawn_token(tiny, exact):
    assert sample(tiny, exact, "rejection", PeekingGate)[0] < 1e-9
