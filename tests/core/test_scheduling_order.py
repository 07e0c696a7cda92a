"""Who goes first in an engine, how large a step is, and what prompts share."""

import itertools

import pytest

from raydec import SamplingParams
from raydec.core.request import EngineRequest
from raydec.core.scheduling.page_pool import PagePool
from raydec.core.scheduling.scheduler import PROTECTED_OUTPUT_TOKENS, Scheduler
from raydec.core.scheduling.state_slots import StateSlotPool
from raydec.core.scheduling.step_plan import SamplerOutput, StepRecord, StepResult
from raydec.core.scheduling.step_sizer import StepSizer
from raydec.core.speculation.cost_model import ModelCost
from raydec.core.speculation.proposal import DraftResult

PAGE_SIZE = 16
MODEL = ModelCost(dense_bytes=1e9, token_flops=1e9, head_flops=1e8, kv_bytes=1e5, attention_flops=1e5)


class Driver:
    """Steps a scheduler. A step takes 30 ms, and `token_seconds` for each token past the fourth."""

    def __init__(self, pool=None, max_running=8, sizer=None, max_batch_tokens=512, token_seconds=0.006):
        self.scheduler = Scheduler(pool or PagePool(1000, PAGE_SIZE), max_batch_tokens, max_running, sizer=sizer)
        self.token_seconds = token_seconds
        self.num_prefilled = 0
        self.cached_tokens = {}  # by the id of each request that has had a token
        self._fillers = itertools.count(100)

    def add(self, name, prompt, max_tokens=1, **options):
        """`prompt` may be a length, which gives one that shares nothing."""
        prompt = [next(self._fillers)] * prompt if isinstance(prompt, int) else prompt
        self.scheduler.add(EngineRequest(name, prompt, SamplingParams(max_tokens=max_tokens, seed=0), **options))

    def step(self):
        """Returns each request's number of tokens in the step."""
        scheduler = self.scheduler
        decoding = scheduler.next_decodes()
        plan = scheduler.schedule({})
        sizes = {segment.request_id: len(segment.tokens) for segment in plan.segments}
        self.num_prefilled += sum(size for name, size in sizes.items() if not scheduler.running[name].is_decoding)
        self.seconds = 0.03 + self.token_seconds * max(sum(sizes.values()) - 4, 0)
        result = StepResult([SamplerOutput([1], []) for _ in plan.sampling_inputs])
        for update in scheduler.commit(plan, result):
            self.cached_tokens[update.request_id] = update.cached_tokens
        if scheduler.sizer:
            scheduler.sizer.observe(StepRecord(decoding, DraftResult(), 0.0, plan, result, self.seconds))
        scheduler.pool.audit([sequence.page_table for sequence in scheduler.running.values()])
        return sizes

    def run_until_first_token(self, *names):
        """Returns the seconds of each step."""
        seconds = []
        while not set(names) <= self.cached_tokens.keys():
            assert self.step()
            seconds.append(self.seconds)
        return seconds


def test_requests_are_admitted_by_priority_then_arrival():
    driver = Driver(max_running=2)
    for name, priority in [("late", 5), ("first", 0), ("urgent", -1), ("second", 0)]:
        driver.add(name, 1, priority=priority)
    assert list(driver.step()) == ["urgent", "first"]


@pytest.mark.parametrize(("length", "priority", "overtakes"), [(20, 0, True), (4000, -5, True), (20, 1, False)])
def test_a_short_or_urgent_prompt_overtakes_one_that_is_being_prefilled(length, priority, overtakes):
    driver = Driver()
    driver.add("long", 3500)
    driver.step()
    driver.add("new", length, priority=priority)
    assert next(iter(driver.step())) == ("new" if overtakes else "long")


@pytest.mark.parametrize("max_running", [1, 8])
def test_a_flood_of_short_urgent_prompts_starves_nothing(max_running):
    driver = Driver(max_running=max_running, max_batch_tokens=64)
    driver.add("long", 640, max_tokens=40, priority=9)
    for index in range(300):
        driver.add(str(index), 64, priority=-9)
        driver.step()
    assert "long" in driver.cached_tokens
    assert "long" not in driver.scheduler.running | driver.scheduler.waiting


@pytest.mark.parametrize(("num_pages", "max_running"), [(1000, 2), (8, 8)], ids=["no slot", "no pages"])
def test_an_urgent_request_preempts_the_least_urgent_and_an_equal_one_waits(num_pages, max_running):
    driver = Driver(PagePool(num_pages, PAGE_SIZE), max_running)
    driver.add("least", 50, max_tokens=70, priority=2)
    driver.add("usual", 50, max_tokens=70)
    driver.step()
    driver.add("equal", 20, priority=2)
    assert set(driver.step()) == {"least", "usual"}
    driver.add("urgent", 20, priority=-1)
    assert set(driver.step()) == {"urgent", "usual"}


def test_a_preempted_request_makes_progress_before_it_is_preempted_again():
    driver = Driver(max_running=1)
    driver.add("victim", 5, max_tokens=1000)
    driver.step()
    driver.add("first", 5, priority=-1)
    assert [list(driver.step()) for _ in range(2)] == [["first"], ["victim"]]
    driver.add("second", 5, priority=-1)
    assert len(driver.run_until_first_token("second")) == PROTECTED_OUTPUT_TOKENS


@pytest.mark.parametrize("token_seconds", [0.002, 0.006, 0.012])
@pytest.mark.parametrize(("setting", "target"), [(None, 0.18), (0.4, 0.4)])
def test_beside_a_stream_steps_fill_the_target_and_keep_to_it(token_seconds, setting, target):
    driver = Driver(sizer=StepSizer(MODEL, setting), token_seconds=token_seconds)
    driver.add("stream", 40, max_tokens=2000)
    for _ in range(40):
        driver.step()
    driver.add("long", 3000)
    seconds = driver.run_until_first_token("long")
    assert max(seconds) < 1.3 * target
    assert sum(seconds) / len(seconds) > 0.75 * target


def test_a_target_that_no_step_can_meet_still_lets_prompts_through():
    driver = Driver(sizer=StepSizer(MODEL, 0.001))
    driver.add("stream", 1, max_tokens=2000)
    driver.step()
    driver.add("long", 80)
    assert len(driver.run_until_first_token("long")) == 10


def test_with_no_stream_chunks_are_as_large_as_pays_and_a_short_prompt_is_not_padded():
    driver = Driver(sizer=StepSizer(MODEL))
    driver.add("earlier", 40, max_tokens=40)
    while driver.scheduler.running or driver.scheduler.waiting:
        driver.step()
    driver.add("long", 3000)
    seconds = driver.run_until_first_token("long")
    assert sum(seconds) < 1.05 * 3000 * driver.token_seconds
    assert max(seconds[1:]) < 1.2
    driver.add("another", 3000)
    driver.add("short", 20)
    assert driver.run_until_first_token("short")[0] < 0.25

    fast = Driver(sizer=StepSizer(ModelCost(1e7, 1e7, 1e6, 1e3, 1e3)), token_seconds=1e-4)
    fast.add("long", 3000)
    assert fast.step() == {"long": 512}


def pool_with_snapshots(num_pages=1000, num_snapshots=4, num_host_slots=0):
    return PagePool(num_pages, PAGE_SIZE, True, StateSlotPool(8, num_snapshots, True, num_host_slots), num_host_slots)


@pytest.mark.parametrize("make_pool", [lambda: PagePool(60, PAGE_SIZE), lambda: pool_with_snapshots(60)])
def test_prompts_that_arrive_together_compute_and_hold_their_prefix_once(make_pool):
    driver = Driver(make_pool(), max_batch_tokens=100)
    for name in "abcd":
        driver.add(name, [7] * 700, max_tokens=50)
    driver.add("forked", [7] * 320 + [8] * 10, max_tokens=50)
    driver.run_until_first_token(*"abcd", "forked")
    assert driver.num_prefilled == 700 + 3 * (700 % PAGE_SIZE) + 10
    assert len(driver.scheduler.running) == 5  # which only shared pages leave room for


def test_choices_that_fit_one_step_get_their_first_tokens_from_it():
    driver = Driver()
    for name in "abcd":
        driver.add(name, [7] * 120)
    assert driver.step() == {"a": 120, "b": 8, "c": 8, "d": 8}


def test_prompts_with_different_salts_share_nothing():
    driver = Driver()
    driver.add("a", [7] * 120, cache_salt=b"a")
    driver.add("b", [7] * 120, cache_salt=b"b")
    assert driver.step() == {"a": 120, "b": 120}


def test_a_follower_goes_on_when_its_leader_is_cancelled():
    driver = Driver(max_batch_tokens=64)
    driver.add("leader", [7] * 200)
    driver.add("follower", [7] * 200)
    assert driver.step() == {"leader": 64}
    driver.scheduler.cancel("leader")
    driver.run_until_first_token("follower")
    assert driver.num_prefilled == 200


def test_a_leader_inherits_the_urgency_of_its_follower():
    driver = Driver(max_batch_tokens=64)
    driver.add("leader", [7] * 2000, priority=1)
    driver.add("other", 2000)
    driver.step()
    driver.add("urgent", [7] * 64 + [8], priority=-1)
    assert [next(iter(driver.step())) for _ in range(2)] == ["leader", "urgent"]


@pytest.mark.parametrize(
    ("make_pool", "expected"),
    [
        (lambda: PagePool(12, PAGE_SIZE), 0),
        (lambda: PagePool(12, PAGE_SIZE, num_host_pages=100), 160),
        (lambda: PagePool(12, PAGE_SIZE, num_host_pages=8), 0),
        (lambda: pool_with_snapshots(12, num_snapshots=1, num_host_slots=100), 160),
    ],
    ids=["no tier", "pages", "too small a tier", "pages and snapshots"],
)
def test_an_evicted_prefix_comes_back_from_host_memory(make_pool, expected):
    driver = Driver(make_pool())
    turns = {"first turn": [7] * 161, "other": 180, "another": 180, "next turn": [7] * 161 + [8] * 9}
    for name, prompt in turns.items():
        driver.add(name, prompt)
        driver.run_until_first_token(name)
    assert driver.cached_tokens["next turn"] == expected
