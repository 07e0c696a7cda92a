"""Drives the scheduler at random against a model of the caches: every row must see exactly its own sequence."""

from collections import deque

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from raydec import SamplingParams
from raydec.core.request import EngineRequest
from raydec.core.scheduling.page_pool import PagePool
from raydec.core.scheduling.scheduler import Scheduler
from raydec.core.scheduling.state_slots import StateSlotPool
from raydec.core.scheduling.step_plan import SamplerOutput, StepResult
from raydec.core.speculation.proposal import COPIED, Proposal
from raydec.worker.verify import verify_coupled

PAGE_SIZE = 2
MAX_DEPTH = 4
STOP_TOKEN = 4
WRONG_TOKEN = 9  # `next_token` never gives it


def next_token(tokens):
    """Stands in for the model: a deterministic function of the whole context."""
    return (sum(tokens) * 7 + len(tokens) ** 2) % 11 % 5


def continuation(tokens, length):
    output = []
    for _ in range(length):
        output.append(next_token(tokens + output))
    return output


class SchedulerMachine(RuleBasedStateMachine):
    @initialize(
        num_pages=st.integers(12, 20),
        max_batch_tokens=st.integers(1, 24),
        max_running=st.integers(1, 6),
        prefix_cache=st.booleans(),
        num_snapshots=st.sampled_from([None, 0, 1, 3]),
        num_stages=st.integers(1, 2),
        num_host_slots=st.sampled_from([0, 1, 3, 16]),
    )
    def start(self, num_pages, max_batch_tokens, max_running, prefix_cache, num_snapshots, num_stages, num_host_slots):
        state_slots = None if num_snapshots is None else StateSlotPool(max_running, num_snapshots, True, num_host_slots)
        pool = PagePool(num_pages, PAGE_SIZE, prefix_cache, state_slots, num_host_slots)
        self.scheduler = Scheduler(pool, max_batch_tokens, max_running, num_stages)
        self.kv_cache = {}  # (page, offset) to the context that its key and value were computed from
        self.page_tables = {}  # by table id, as a rank keeps them
        self.recurrent_states = {}  # state slot to the tokens folded into it
        self.host_pages = {}  # by slot
        self.host_snapshots = {}
        self.expected_outputs = {}  # request id to the tokens that it has yet to get
        self.in_flight = deque()
        self.num_requests = 0

    @rule(
        # Most prompts start with one of a few prefixes, which the caches then share, evict and bring back.
        prompt=st.lists(st.integers(0, 1), min_size=1, max_size=10)
        | st.tuples(st.integers(0, 3), st.integers(1, 9)).map(lambda drawn: [drawn[0]] * drawn[1] + [5]),
        max_tokens=st.integers(1, 14),
        priority=st.integers(0, 1),
        has_stop_token=st.booleans(),
    )
    def add(self, prompt, max_tokens, priority, has_stop_token):
        self.num_requests += 1
        request_id = str(self.num_requests)
        output = continuation(prompt, max_tokens)
        if has_stop_token and STOP_TOKEN in output:
            output = output[: output.index(STOP_TOKEN) + 1]
        self.expected_outputs[request_id] = output
        sampling = SamplingParams(max_tokens=max_tokens, seed=0, stop_token_ids=[STOP_TOKEN] if has_stop_token else [])
        self.scheduler.add(EngineRequest(request_id, prompt, sampling, max_depth=MAX_DEPTH, priority=priority))

    @precondition(lambda self: self.expected_outputs)
    @rule(data=st.data())
    def cancel(self, data):
        request_id = data.draw(st.sampled_from(sorted(self.expected_outputs)))
        del self.expected_outputs[request_id]
        self.scheduler.cancel(request_id)

    @precondition(lambda self: len(self.in_flight) < 2)
    @rule(num_right=st.integers(0, 5), num_wrong=st.integers(0, 3), stale=st.booleans())
    def submit(self, num_right, num_wrong, stale):
        drafts = {}
        for sequence in self.scheduler.next_decodes():
            tokens = continuation(sequence.tokens, num_right) + [WRONG_TOKEN] * num_wrong
            length = len(sequence.tokens) - 1 if stale else len(sequence.tokens)
            drafts[sequence.id] = Proposal(sequence.id, length, COPIED, tokens[: sequence.draft_limit], [])
        plan = self.scheduler.schedule(drafts)
        assert sum(len(segment.tokens) for segment in plan.segments) <= self.scheduler.max_batch_tokens
        assert all(len(each.drafts) <= (0 if stale else MAX_DEPTH) for each in plan.sampling_inputs)
        self.in_flight.append(plan)

    @precondition(lambda self: self.in_flight)
    @rule()
    def collect(self):
        plan = self.in_flight.popleft()
        if plan.segments and plan.segments[0].host_copies:
            self.copy_with_host(*plan.segments[0].host_copies)
        for segment in plan.segments:  # as in a real pass, every snapshot is restored before any is saved
            if segment.state and segment.state.restore_from is not None:
                self.recurrent_states[segment.state.state_slot] = self.recurrent_states[segment.state.restore_from]
        sampling_inputs = iter(plan.sampling_inputs)
        outputs = []
        for segment in plan.segments:
            context = self.scheduler.running[segment.request_id].tokens[: segment.start] + segment.tokens
            self.attend(segment, context)
            if segment.state:
                self.update_recurrent_state(segment, context)
            if segment.num_sampled:
                ends = range(len(context) - segment.num_sampled + 1, len(context) + 1)
                samples = [next_token(context[:end]) for end in ends]
                outputs.append(SamplerOutput(verify_coupled(next(sampling_inputs).drafts, samples), []))
        for update in self.scheduler.commit(plan, StepResult(outputs)):
            expected = self.expected_outputs.pop(update.request_id)
            assert update.tokens == expected[: len(update.tokens)]
            assert (update.finish_reason is not None) == (len(update.tokens) == len(expected))
            if not update.finish_reason:
                self.expected_outputs[update.request_id] = expected[len(update.tokens) :]

    def copy_with_host(self, pages, snapshots):
        for page, slot in pages.saves if pages else ():
            self.host_pages[slot] = [self.kv_cache[page, offset] for offset in range(PAGE_SIZE)]
        for page, slot in pages.loads if pages else ():
            self.kv_cache.update({(page, offset): each for offset, each in enumerate(self.host_pages[slot])})
        for state_slot, slot in snapshots.saves if snapshots else ():
            self.host_snapshots[slot] = self.recurrent_states[state_slot]
        for state_slot, slot in snapshots.loads if snapshots else ():
            self.recurrent_states[state_slot] = self.host_snapshots[slot]

    def attend(self, segment, context):
        """Writes the segment's rows to the KV cache, and checks every slot that they read."""
        pages = self.page_tables.setdefault(segment.table_id, [])
        pages[segment.first_page :] = segment.pages
        for position in range(len(context)):
            slot = pages[position // PAGE_SIZE], position % PAGE_SIZE
            if position >= segment.start:
                self.kv_cache[slot] = context[: position + 1]
            assert self.kv_cache[slot] == context[: position + 1]

    def update_recurrent_state(self, segment, context):
        update = segment.state
        num_drafts = max(segment.num_sampled - 1, 0)
        if update.num_committed:
            assert self.recurrent_states[update.state_slot] == context[: update.num_committed]
        assert update.num_committed <= segment.start <= update.commit_until <= len(context) - num_drafts
        assert len(context) - update.commit_until <= PAGE_SIZE + MAX_DEPTH
        self.recurrent_states[update.state_slot] = context[: update.commit_until]
        if update.save_to is not None:
            self.recurrent_states[update.save_to] = context[: update.commit_until]

    @precondition(lambda self: not self.in_flight)
    @rule(num_steps=st.integers(1, 4), num_right=st.integers(0, 2))
    def run(self, num_steps, num_right):
        for _ in range(num_steps):
            self.submit(num_right, num_wrong=1, stale=False)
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
            if self.expected_outputs:
                self.run(num_steps=1, num_right=1)
        assert not self.expected_outputs, "a request starved"
        assert self.scheduler.pool.num_free == self.scheduler.pool.num_pages
        assert self.scheduler.pending_prefill_tokens() == 0


@pytest.mark.parametrize("num_examples", [40, pytest.param(200, marks=pytest.mark.slow)])
def test_every_request_gets_its_own_tokens_and_no_page_leaks(num_examples):
    run_state_machine_as_test(SchedulerMachine, settings=settings(max_examples=num_examples, stateful_step_count=50))
