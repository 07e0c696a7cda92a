"""Warnings about a drafter whose acceptance rate is far below what its training measured."""

from raydec import SamplingParams
from raydec.core.request import EngineRequest
from raydec.core.scheduling.sequence import Sequence
from raydec.core.scheduling.step_plan import SamplerOutput, SamplingInput, Segment, StepPlan, StepRecord, StepResult
from raydec.core.speculation.drafter_health import DrafterHealth
from raydec.core.speculation.proposal import MODELLED, DraftResult, Proposal


def step(draft, sampled):
    """A step in which the first draft token was `draft`, and the target's token was `sampled`."""
    greedy = SamplingParams(max_tokens=9, temperature=0, seed=0)
    return StepRecord(
        decoding=[Sequence(EngineRequest("a", [0], greedy), 0)],
        draft_result=DraftResult([Proposal("a", 1, MODELLED, [draft], [0.5])]),
        draft_seconds=0.0,
        plan=StepPlan([Segment("a", [0], 0, [0], 1)], [SamplingInput(greedy, 0, 1, 1, [], [])]),
        result=StepResult([SamplerOutput([sampled], [])]),
        step_seconds=0.0,
    )


def test_a_failing_drafter_is_reported_once_and_cleared_when_it_recovers():
    warned = []
    health = DrafterHealth({"default": 0.8}, lambda name, problem: warned.append(name))
    for _ in range(400):
        health.observe(step(draft=1, sampled=2))
    assert health.is_suspect("default")
    for _ in range(400):
        health.observe(step(draft=1, sampled=1))
    assert not health.is_suspect("default")
    assert warned == ["default"]
