"""Runs the target's first steps before any request does, to compile the kernels and to seed the step cost model."""

import random
from time import perf_counter

from raydec.core.request import RequestLimits
from raydec.core.sampling import SamplingParams
from raydec.core.scheduling.step_plan import SamplingInput, Segment, StepPlan
from raydec.core.speculation.cost_model import BatchShape, StepCostModel
from raydec.engine.protocols import Executor

_TIMED_STEP_TOKENS = (1, 4, 8, 2, 16, 1)  # the size of each step that is timed for the cost model


def _verification_step(num_tokens: int, limits: RequestLimits, rng: random.Random) -> StepPlan:
    """Plans one random token followed by drafts. It writes to page 0, which no request holds yet."""
    tokens = rng.choices(range(limits.vocab_size), k=min(num_tokens, limits.max_model_len))
    segment = Segment("warm-up", tokens, start=0, pages=[0], num_sampled=len(tokens))
    sampling_input = SamplingInput(
        SamplingParams(seed=0), choice=0, prompt_length=1, position=1, history=[], drafts=tokens[1:]
    )
    return StepPlan([segment], [sampling_input])


def warm_up(executor: Executor, cost_models: list[StepCostModel], limits: RequestLimits) -> None:
    """Runs one untimed step, which compiles. If there are cost models, it then times a few more for them."""
    rng = random.Random(0)
    executor.submit(_verification_step(1, limits, rng))
    executor.collect()
    for num_tokens in _TIMED_STEP_TOKENS if cost_models else ():
        plan = _verification_step(num_tokens, limits, rng)
        start = perf_counter()
        executor.submit(plan)
        result = executor.collect()
        seconds = perf_counter() - start
        for cost_model in cost_models:
            cost_model.observe(BatchShape.from_plan(plan), result.mean_active_experts, seconds)
