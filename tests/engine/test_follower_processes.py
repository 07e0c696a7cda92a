"""`LLM` with several ranks, whose followers are child processes."""

import gc
import subprocess
import sys

import psutil
import pytest

from loadtests.server import wait_for
from raydec import LLM, SamplingParams
from tests.drafters import upstream
from tests.models.passes import TOKENS

pytestmark = pytest.mark.slow
SAMPLING = SamplingParams(max_tokens=30, temperature=2, seed=1, logit_bias=dict.fromkeys(range(2, 30, 3), 12))


def followers_of(process):
    return [child for child in process.children() if "raydec.engine.follower_processes" in child.cmdline()]


@pytest.mark.parametrize("layout", [{"tp": 2, "drafter_tp": 2}, {"tp": 2, "pp": 2}], ids=str)
def test_it_answers_and_drafts_as_one_rank_does_and_its_followers_end_with_it(tiny, tmp_path, layout):
    target = tiny(**upstream.TARGET)
    upstream.DRAFTER_FORMATS["dflash"](tmp_path, target)
    settings = {"drafter": str(tmp_path), "depth": 3, "max_batch_tokens": 16}
    prompts = [TOKENS[:50], TOKENS[5:20], TOKENS[7:9]]
    expected = LLM(target, **settings).generate_batch(prompts, SAMPLING)

    llm = LLM(target, **settings, **layout)
    stream = llm.stream(prompts[0], SAMPLING)
    next(stream)
    stream.close()
    answers = llm.generate_batch(prompts, SAMPLING)
    assert [each.tokens for each in answers] == [each.tokens for each in expected]
    assert sum(each.speculation.accepted for each in answers) > 0
    assert len(followers_of(psutil.Process())) == layout["tp"] * layout.get("pp", 1) - 1
    del llm, stream
    gc.collect()
    assert not followers_of(psutil.Process())


def test_a_killed_caller_leaves_no_follower(tiny):
    script = f"from raydec import LLM; llm = LLM({tiny()!r}, tp=2); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as caller:
        caller.stdout.readline()
        (follower,) = followers_of(psutil.Process(caller.pid))
        caller.kill()
    wait_for(lambda: not follower.is_running() or follower.status() == psutil.STATUS_ZOMBIE, "the follower to end")
