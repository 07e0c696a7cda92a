"""A recorded forward pass gives the bits of an eager one, in every family."""

import random
import weakref

import pytest
import torch

from raydec.core.scheduling.step_plan import Segment, StateUpdate
from raydec.core.settings import EngineSettings
from raydec.engine.startup.model_runner import build_kernels, build_runner
from raydec.engine.startup.resolve import resolve_config
from raydec.models.decoder import Decoder
from raydec.worker.model_runner import ModelRunner
from tests.checkpoints import FRONTIER, VOCAB
from tests.models.marks import slow_except

# The tokens of each of three sequences, in each step. Batches of one size recur with other numbers of sequences.
STEPS = [(5, 0, 0), (1, 3, 1), (1, 0, 0), (0, 0, 1), (0, 16, 0), (4, 1, 0), (7, 2, 7), (0, 5, 0)]


@pytest.mark.parametrize("family", slow_except(["qwen3_moe", *FRONTIER], ["deepseek_v3", "qwen3_5_moe_text"]))
def test_small_batches_run_no_python_in_the_model_and_give_the_same_bits(tiny, family, monkeypatch):
    resolved, _ = resolve_config(EngineSettings(model=tiny(family), kv_cache_tokens=256, max_running=3))
    recorded = build_runner(resolved, resolved.target, build_kernels(resolved))
    eager = ModelRunner(recorded.model, recorded.cache_config)
    rng = random.Random(0)
    lengths = [0, 0, 0]
    for counts in STEPS:
        segments = []
        for sequence, count in enumerate(counts):
            start = lengths[sequence]
            lengths[sequence] += count
            pages = [3 * index + sequence for index in range(1 + lengths[sequence] // 16)]
            state = StateUpdate(sequence, start, start + count, not start)
            if count:
                segments.append(Segment("a", rng.choices(range(VOCAB), k=count), start, pages, count, state=state))
        expected = eager.run(segments)
        with monkeypatch.context() as patch:
            patch.delattr(Decoder, "forward")
            assert all(map(torch.equal, recorded.run(segments), expected))


def test_a_runners_caches_are_freed_with_it(tiny):
    resolved, _ = resolve_config(EngineSettings(model=tiny(), kv_cache_tokens=256))
    runner = build_runner(resolved, resolved.target, build_kernels(resolved))
    cache = weakref.ref(runner.caches[0])
    del runner
    assert cache() is None
