"""Times the finished drafter against no speculation, in the engine that serves."""

import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from raydec.core.request import Speculation
from raydec.core.sampling import SamplingParams
from raydec.engine.llm import LLM
from raydec.training.job import TimeBudget, TrainingJob

_MOST_TOKENS, _SPARE_SECONDS = 128, 3.0


def measure_speed(
    job: TrainingJob, drafter: Path, prompts: list[list[int]], clock: TimeBudget
) -> dict[str, Any] | None:
    """One greedy stream, each prompt both ways in turn, for as long as there is time."""
    llm = LLM(**asdict(replace(job.engine, drafter=str(drafter), max_running=1)))
    seconds, tokens, counts, longest, done = {0: 0.0, None: 0.0}, 0, Speculation(), 0.0, 0
    for prompt in prompts:
        if clock.now + 1.5 * longest + _SPARE_SECONDS > clock.end:
            break
        began = clock.now
        llm.generate(prompt, SamplingParams(max_tokens=1))  # so that both find it in the cache
        most = _MOST_TOKENS if longest else 16  # the first shows how long an answer takes
        sampling = SamplingParams(max_tokens=min(job.max_tokens, most), temperature=0)
        for depth in (0, None) if done % 2 else (None, 0):
            start = time.perf_counter()
            answer = llm.generate(prompt, sampling, max_depth=depth)
            seconds[depth] += time.perf_counter() - start
            counts += answer.speculation if depth is None else Speculation()
        tokens, done = tokens + len(answer.tokens), done + 1
        longest = max(longest, (clock.now - began) * min(job.max_tokens, _MOST_TOKENS) / (sampling.max_tokens or 1))
    if not done:
        return None
    return {
        "prompts": done,
        "tokens_a_second": tokens / seconds[None],
        "tokens_a_second_without": tokens / seconds[0],
        "speed_up": seconds[0] / seconds[None],
        "tokens_a_step": counts.acceptance_length,
    }
