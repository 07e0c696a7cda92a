"""With pipeline parallelism, the engine keeps one batch in flight per stage."""

from collections import deque

from raydec import SamplingParams
from raydec.core.request import EngineRequest
from raydec.core.scheduling.page_pool import PagePool
from raydec.core.scheduling.scheduler import Scheduler
from raydec.core.scheduling.step_plan import SamplerOutput, StepResult
from raydec.core.speculation.gate import FixedGate
from raydec.drafters.ngram import NgramDrafter
from raydec.engine.engine import Engine


class PipelineExecutor:
    """Stands in for a model that always samples token 1."""

    def __init__(self):
        self.in_flight = deque()
        self.batch_sizes = []  # at each `collect`, the number of sequences in each plan in flight

    def submit(self, plan):
        self.in_flight.append(plan)

    def collect(self):
        self.batch_sizes.append([len(plan.segments) for plan in self.in_flight])
        plan = self.in_flight.popleft()
        return StepResult([SamplerOutput([1] * (len(each.drafts) + 1), []) for each in plan.sampling_inputs])

    def publish_hidden_states(self):
        pass


def test_sequences_are_divided_among_the_stages_and_one_can_be_cancelled_in_flight():
    executor = PipelineExecutor()
    drafter = NgramDrafter()
    scheduler = Scheduler(PagePool(100, 16), max_batch_tokens=512, max_running=8, num_stages=3)
    engine = Engine(scheduler, executor, FixedGate(3), drafter)
    for request_id in "abcdef":
        engine.add(EngineRequest(request_id, [1] * 9, SamplingParams(max_tokens=41, seed=0), max_depth=3))
    updates = [update for _ in range(8) for update in engine.step()]
    assert executor.batch_sizes[1:] == [[2, 2, 2]] * 7

    cancelled = executor.in_flight[0].segments[0].request_id
    engine.cancel(cancelled)
    while engine.busy:
        updates += engine.step()
    assert {update.request_id for update in updates if update.finish_reason} == set("abcdef") - {cancelled}
    assert all(update.speculation.accepted == 3 for update in updates[6:])  # the first six are the prefills
    assert scheduler.pool.num_free == 100
    assert drafter.indexes == {}
