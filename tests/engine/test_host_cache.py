"""A prefix that comes back from host memory, or that another request is still computing, gives the same bits."""

import random
from dataclasses import replace

import pytest

from raydec import LLM
from raydec.core.errors import SetupError
from tests.checkpoints import FRONTIER, VOCAB
from tests.drafters import upstream
from tests.engine.workload import FILTERED, output_of

slow = pytest.mark.slow
SAMPLING = replace(FILTERED, max_tokens=12)
SMALL_CACHE = {"kv_cache_tokens": 160, "state_snapshots": 1, "max_running": 4, "max_batch_tokens": 40}
HISTORIES = [random.Random(seed).choices(range(3, VOCAB), k=100) for seed in range(3)]


def take_turns(llm):
    """Three conversations take two turns each, in a cache that has room for one."""
    first = [llm.generate(history, SAMPLING) for history in HISTORIES]
    return [
        llm.generate(history + answer.tokens + [5], SAMPLING) for history, answer in zip(HISTORIES, first, strict=True)
    ]


def check_next_turns(model, **settings):
    completions = take_turns(LLM(model, **SMALL_CACHE, **settings))
    assert all(completion.cached_tokens >= 96 for completion in completions)
    without = take_turns(LLM(model, host_cache_gb=0, **SMALL_CACHE, **settings))
    assert not any(completion.cached_tokens for completion in without)
    assert list(map(output_of, completions)) == list(map(output_of, without))
    return completions, without


@pytest.mark.parametrize(
    "family", [name if name == "qwen3_5_moe_text" else pytest.param(name, marks=slow) for name in FRONTIER]
)
def test_a_next_turn_reads_its_history_from_host_memory(tiny, family):
    check_next_turns(tiny(family), drafter="none")


@slow
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("granitemoe", {"kv_cache_dtype": "fp8", "tp": 2}),
        ("qwen3_5_moe_text", {"pp": 2}),
        ("deepseek_v3", {"tp": 2, "decode_context_parallel": True}),
    ],
)
def test_every_rank_keeps_its_own_part(tiny, family, settings):
    check_next_turns(tiny(family), drafter="none", **settings)


def test_a_learned_drafters_hidden_states_come_back_too(tiny, tmp_path):
    target = tiny(**upstream.TARGET)
    upstream.DRAFTER_FORMATS["eagle"](tmp_path, target)
    stored = []
    for host_cache_gb in (1, 0):
        llm = LLM(target, drafter=str(tmp_path), depth=2, host_cache_gb=host_cache_gb, **SMALL_CACHE)
        states = llm._engine.executor.runner.hidden_states
        (projected,) = states.projections.values()

        def keep_states(sequence, states=states, table=projected.table):
            states.flush()
            stored.append(table.rows.unflatten(0, (-1, 16))[sequence.page_table.pages[:6]].clone())

        llm._engine.scheduler.on_end = keep_states
        assert all(bool(completion.cached_tokens) == bool(host_cache_gb) for completion in take_turns(llm))
    assert all(loaded.equal(computed) for loaded, computed in zip(stored[:6], stored[6:], strict=True))


@pytest.mark.parametrize("family", ["granitemoe", *(pytest.param(name, marks=slow) for name in FRONTIER)])
def test_prompts_that_arrive_together_share_their_prefix_and_change_no_token(tiny, family):
    prompts = [[*HISTORIES[0][:length], 5] for length in (99, 99, 50, 20)]
    completions = LLM(tiny(family), drafter="none").generate_batch(prompts, SAMPLING)
    assert sorted(completion.cached_tokens for completion in completions) == [0, 16, 48, 96]
    expected = LLM(tiny(family), drafter="none", prefix_cache=False).generate_batch(prompts, SAMPLING)
    assert list(map(output_of, completions)) == list(map(output_of, expected))


def test_a_tier_that_is_larger_than_the_free_memory_is_refused(tiny):
    with pytest.raises(SetupError, match="host_cache_gb is 1000000"):
        LLM(tiny(), host_cache_gb=10**6)
