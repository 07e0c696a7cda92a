from collections import Counter
from random import Random

import pytest

from raydec.core.routing.drafter_choice import choose_drafter
from raydec.core.settings import EngineSettings
from raydec.core.speculation.drafter_speedups import DrafterSpeedups


def choices(speedups, named=None, **settings):
    chosen = EngineSettings(model="m", drafters="a=x,b=y", **settings)
    rng = Random(0)
    return Counter(choose_drafter(chosen, list(chosen.named_drafters), named, speedups, rng) for _ in range(1000))


def test_each_is_tried_and_then_the_best_gets_nearly_all():
    assert choices({"default": 2.0}).keys() == {"a", "b"}
    counts = choices({"default": 1.1, "a": 1.7, "b": 0.9})
    assert counts["a"] > 900 and min(counts["default"], counts["b"]) > 10
    assert choices({"a": 1.7}, "b") == {"b": 1000}
    assert choices({}, depth=3) == {"default": 1000}


def test_a_speedup_counts_the_cost_and_follows_recent_steps():
    speedups = DrafterSpeedups()
    for accepted, steps in ((0, 5000), (2, 20000)):
        for _ in range(steps):
            speedups.add("a", accepted, 0.25)
            speedups.add_steps("a", 1, 0.25)
        assert speedups.read() == {"a": pytest.approx((1 + accepted) / 1.5, abs=0.01)}
