"""With several stages, the engine keeps a batch in each."""

from collections import deque

from raydec import SamplingParams
from raydec.core.request import EngineRequest
from raydec.core.scheduling.page_pool import PagePool
from raydec.core.scheduling.scheduler import Scheduler
from raydec.core.scheduling.step_plan import SamplerOutput, StepResult
from raydec.core.speculation.gate import FixedGate
from raydec.drafters.ngram import NgramDrafter
from raydec.engine.engine import Engine


class Pipe:
    """A model that always says 1."""

    def __init__(self):
        self.plans, self.seen = deque(), []

    def submit(self, plan):
        self.plans.append(plan)

    def publish_states(self):
        pass

    def collect(self):
        self.seen.append([len(plan.segments) for plan in self.plans])
        return StepResult(
            [SamplerOutput([1] * (len(draw.drafts) + 1), []) for draw in self.plans.popleft().sampling_inputs]
        )


def test_streams_are_shared_among_the_batches_in_flight_and_one_may_leave_meanwhile():
    pipe, drafter = Pipe(), NgramDrafter()
    engine = Engine(Scheduler(PagePool(100, 16), 512, 8, stages=3), pipe, FixedGate(3), drafter)
    for name in "abcdef":
        engine.add(EngineRequest(name, [1] * 9, SamplingParams(max_tokens=41, seed=0), 3))
    updates = [update for _ in range(8) for update in engine.step()]
    assert pipe.seen[1:] == [[2, 2, 2]] * 7
    gone = pipe.plans[0].segments[0].request_id
    engine.cancel(gone)
    while engine.busy:
        updates += engine.step()
    assert {update.request_id for update in updates if update.finish_reason} == set("abcdef") - {gone}
    assert all(update.speculation.accepted == 3 for update in updates[6:])
    assert (engine.scheduler.pool.num_free, drafter.indexes) == (100, {})
