"""Promise 1, bit for bit, where a sequence keeps rings, latents or recurrent state."""

import functools
from dataclasses import replace

import pytest

from raydec import LLM
from tests.checkpoints import FRONTIER
from tests.engine.test_same_tokens import JOBS, OPTIONS, PROMPTS, essence, together

SMALL = {"max_running": 8, "max_batch_tokens": 20}  # a ring is then 48 tokens, which every answer wraps around
pytestmark = pytest.mark.parametrize("family", FRONTIER)


@functools.cache
def alone(folder, **settings):
    llm = LLM(folder, drafter="none", prefix_cache=False, max_running=1, **settings)
    return [essence(llm.generate(*job)) for job in JOBS]


def totals(answers):
    return [sum(getattr(done.speculation, key) for done in answers) for key in ("drafted", "accepted")]


@pytest.mark.parametrize("settings", [{}, {"kv_cache_dtype": "fp8", "quantize": "int4"}], ids=["exact", "rounded"])
def test_drafts_accepted_and_rejected(tiny, family, settings):
    answers = together(LLM(tiny(family), depth=7, **SMALL, **settings))
    assert [essence(done) for done in answers] == alone(tiny(family), **settings)
    drafted, accepted = totals(answers)
    assert 20 < accepted < drafted - 20
    assert (alone(tiny(family), **settings) == alone(tiny(family))) == (not settings)


def test_as_its_own_drafter_it_is_always_right_even_after_hits(tiny, family):
    llm, jobs = LLM(tiny(family), drafter=tiny(family), depth=16, max_running=8), JOBS[2::4]
    for hits in (False, True):
        answers = together(llm, jobs)
        assert [essence(done) for done in answers] == alone(tiny(family))[2::4]
        drafted, accepted = totals(answers)
        assert accepted == drafted > 200
        assert [done.cached_tokens for done in answers] == [0, 32 * hits, 96 * hits, 16 * hits]


def test_as_a_drafter_it_undoes_its_rejected_drafts(tiny, family):
    """Its drafts after a rejection are those that it makes when it starts afresh from the same tokens."""
    settings, options = {"drafter": tiny(family), "depth": 4, "max_running": 2}, replace(OPTIONS[2], max_tokens=40)
    llm, fresh, rounds = (
        LLM(tiny(family), quantize="int4", **settings),
        LLM(tiny(family), prefix_cache=False, **settings),
        [],
    )
    drafter = llm._engine.drafter
    propose = drafter.propose

    def record(draft_requests, timeout):
        drafted = propose(draft_requests, timeout)
        rounds.append(
            (replace(draft_requests[0], request_id=str(len(rounds)), tokens=list(draft_requests[0].tokens)), drafted)
        )
        return drafted

    drafter.propose = record
    done = llm.generate(PROMPTS[1], options)
    assert 3 < done.speculation.accepted < done.speculation.drafted - 3
    for ask, drafted in rounds:
        assert fresh._engine.drafter.propose([ask], 0.0).proposals[0].confidences == drafted.proposals[0].confidences
        fresh._engine.drafter.release(ask.request_id)


def test_a_shared_prefix_is_resumed_from_where_prompts_part(tiny, family):
    llm, plain = LLM(tiny(family), depth=4, max_running=2), LLM(tiny(family), prefix_cache=False, max_running=1)
    prompts = [PROMPTS[2][:70] + [token] * 50 for token in (3, 4, 5)]
    answers = [llm.generate(prompt, OPTIONS[3]) for prompt in prompts]
    assert [essence(done) for done in answers] == [essence(plain.generate(prompt, OPTIONS[3])) for prompt in prompts]
    assert [done.cached_tokens for done in answers] == [0, 64 * (family == "deepseek_v3"), 64]


def test_preemption_with_few_snapshots(tiny, family):
    llm = LLM(tiny(family), drafter=tiny("llama"), depth=3, kv_cache_tokens=256, state_snapshots=2, **SMALL)
    for _ in range(2):
        assert [essence(done) for done in together(llm)] == alone(tiny(family))
    assert llm._engine.scheduler.preemptions > 3
    llm._engine.scheduler.pool.audit([])
