"""The scheduler against a model of the cache: every row must see exactly its own sequence's tokens."""

from collections import deque

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from raydec import SamplingParams
from raydec.core.request import EngineRequest
from raydec.core.scheduling.page_pool import PagePool
from raydec.core.scheduling.scheduler import Scheduler
from raydec.core.scheduling.state_slots import StateSlotPool
from raydec.core.scheduling.step_plan import SamplerOutput, StepResult
from raydec.core.speculation.proposal import COPIED, Proposal
from raydec.worker.verify import coupled

PAGE, STOP = 2, 4


def next_token(tokens):
    return (sum(tokens) * 7 + len(tokens) ** 2) % 11 % 5


def continuation(tokens, count):
    tokens = list(tokens)
    for _ in range(count):
        tokens.append(next_token(tokens))
    return tokens[len(tokens) - count :]


class SchedulerMachine(RuleBasedStateMachine):
    @initialize(
        pages=st.integers(12, 20),
        budget=st.integers(1, 24),
        running=st.integers(1, 6),
        cache=st.booleans(),
        snapshots=st.sampled_from([None, 0, 1, 3]),
        stages=st.integers(1, 2),
    )
    def start(self, pages, budget, running, cache, snapshots, stages):
        slots = None if snapshots is None else StateSlotPool(running, snapshots)
        self.scheduler = Scheduler(PagePool(pages, PAGE, cache, slots), budget, running, stages)
        self.states = {}  # a slot -> the tokens that its recurrent state has taken in
        self.slots = {}  # (page, offset) -> the tokens that its key and value were computed from
        self.owed, self.in_flight, self.count = {}, deque(), 0

    @rule(
        prompt=st.lists(st.integers(0, 1), min_size=1, max_size=10),
        length=st.integers(1, 14),
        priority=st.integers(0, 1),
        stops=st.booleans(),
    )
    def add(self, prompt, length, priority, stops):
        self.count += 1
        answer = continuation(prompt, length)
        self.owed[str(self.count)] = answer[: answer.index(STOP) + 1] if stops and STOP in answer else answer
        sampling = SamplingParams(max_tokens=length, seed=0, stop_token_ids=[STOP] * stops)
        self.scheduler.add(EngineRequest(str(self.count), prompt, sampling, max_depth=4, priority=priority))

    @precondition(lambda self: self.owed)
    @rule(data=st.data())
    def cancel(self, data):
        name = data.draw(st.sampled_from(sorted(self.owed)))
        del self.owed[name]
        self.scheduler.cancel(name)

    @precondition(lambda self: len(self.in_flight) < 2)
    @rule(right=st.integers(0, 5), wrong=st.integers(0, 3), stale=st.booleans())
    def submit(self, right=0, wrong=0, stale=False):
        drafts = {
            s.id: Proposal(s.id, len(s.tokens) - stale, COPIED, continuation(s.tokens, right) + [9] * wrong, [])
            for s in self.scheduler.decoding()
        }
        plan = self.scheduler.schedule(drafts)
        assert sum(len(segment.tokens) for segment in plan.segments) <= self.scheduler.max_batch_tokens
        assert all(len(draw.drafts) <= (0 if stale else 4) for draw in plan.sampling_inputs)
        self.in_flight.append(plan)

    @precondition(lambda self: self.in_flight)
    @rule()
    def publish_states(self):
        pass

    def collect(self):
        plan, outcomes = self.in_flight.popleft(), []
        draws, moves = iter(plan.sampling_inputs), [segment.state for segment in plan.segments if segment.state]
        self.states |= {move.state_slot: self.states[move.restore] for move in moves if move.restore is not None}
        for segment in plan.segments:
            seen = self.scheduler.running[segment.request_id].tokens[: segment.start] + segment.tokens
            for position in range(len(seen)):
                slot = segment.pages[position // PAGE], position % PAGE
                if position >= segment.start:
                    self.slots[slot] = seen[: position + 1]
                assert self.slots[slot] == seen[: position + 1]
            if move := segment.state:
                assert not move.num_committed or self.states[move.state_slot] == seen[: move.num_committed]
                assert (
                    move.num_committed
                    <= segment.start
                    <= move.commit_until
                    <= len(seen) - max(segment.num_sampled - 1, 0)
                )
                assert len(seen) - move.commit_until <= PAGE + 4
                self.states[move.state_slot] = self.states[move.save] = seen[: move.commit_until]
            if segment.num_sampled:
                samples = [next_token(seen[:end]) for end in range(len(seen) - segment.num_sampled + 1, len(seen) + 1)]
                outcomes.append(SamplerOutput(coupled(next(draws).drafts, samples), []))
        for update in self.scheduler.commit(plan, StepResult(outcomes)):
            owed = self.owed.pop(update.request_id)
            assert update.tokens == owed[: len(update.tokens)]
            assert (update.finish_reason is not None) == (len(update.tokens) == len(owed))
            if not update.finish_reason:
                self.owed[update.request_id] = owed[len(update.tokens) :]

    @precondition(lambda self: not self.in_flight)
    @rule(steps=st.integers(1, 4), right=st.integers(0, 2))
    def run(self, steps, right):
        for _ in range(steps):
            self.submit(right, 1)
            self.collect()
            self.every_page_is_accounted_for()

    @invariant()
    def every_page_is_accounted_for(self):
        scheduler = self.scheduler
        scheduler.pool.audit([sequence.page_table for sequence in scheduler.running.values()])
        assert len(scheduler.running) <= scheduler.max_running
        assert not any(sequence.page_table.pages for sequence in scheduler.waiting.values())

    def teardown(self):
        if not hasattr(self, "scheduler"):
            return
        while self.in_flight:
            self.collect()
        for _ in range(2000):
            if self.owed:
                self.run(1, 1)
        assert not self.owed, "a request starved"
        assert (self.scheduler.pool.num_free, self.scheduler.pending_prefill_tokens()) == (
            self.scheduler.pool.num_pages,
            0,
        )


TestScheduler = SchedulerMachine.TestCase
TestScheduler.settings = settings(max_examples=200, stateful_step_count=50)


def test_priority_goes_first_then_arrival():
    scheduler = Scheduler(PagePool(50, PAGE), 100, 2)
    for name, priority in [("late", 5), ("first", 0), ("urgent", -1), ("second", 0)]:
        scheduler.add(EngineRequest(name, [1], SamplingParams(max_tokens=1, seed=0), priority=priority))
    assert [segment.request_id for segment in scheduler.schedule({}).segments] == ["urgent", "first"]
