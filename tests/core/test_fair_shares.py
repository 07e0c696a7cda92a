"""A router's stream table under overload: who waits, who is preempted, and what each caller gets."""

import itertools
from collections import Counter

import pytest

from raydec import SamplingParams
from raydec.core.request import EngineRequest
from raydec.core.routing.caller import DEFAULT_CALLER, Caller
from raydec.core.routing.rate_limits import CallerUsage, RateLimiter
from raydec.core.routing.stream_table import RoutedStream, StreamTable
from raydec.core.settings import ServeSettings

FLOODER = Caller("flooder")
OTHER = Caller("other")


class Router:
    """One step prefills up to 512 tokens, shortest prompt first, and gives every other stream a token."""

    def __init__(self, max_running=8, replicas="a", cache_tokens=10**6):
        self.table = StreamTable(ServeSettings(model="m", max_running=max_running, max_queue=32))
        self.served = Counter()  # prompt and output tokens, by caller name
        self.preempted = []
        self._loads = dict.fromkeys(replicas, (cache_tokens, 0))
        self._prefilled = Counter()
        self._ids = itertools.count()
        self.table.dispatcher.set_replicas(self._loads)

    def send(self, prompt_tokens=20, max_tokens=1000, n=1, priority=0, caller=DEFAULT_CALLER):
        """Returns the request's streams, or none if it is refused."""
        number = next(self._ids)
        prompt = [number] * prompt_tokens
        sampling = SamplingParams(max_tokens=max_tokens, seed=0)
        if not self.table.admit(0, [(prompt, sampling)], caller):
            return []
        request = EngineRequest(str(number), prompt, sampling, priority=priority)
        streams = [RoutedStream(request=request, caller=caller) for _ in range(n)]
        for stream in streams:
            self.table.add(stream)
        self.table.dispatch(self.preempted.append)
        return streams

    def step(self):
        budget = 512
        for stream in sorted(self.table.running.values(), key=lambda each: each.entry.pending_prefill):
            chunk = min(max(stream.entry.pending_prefill - self._prefilled[stream.attempt_id], 0), budget)
            budget -= chunk
            self._prefilled[stream.attempt_id] += chunk
            self.served[stream.caller.name] += chunk
            if self._prefilled[stream.attempt_id] >= stream.entry.pending_prefill:
                finished = len(stream.output_tokens) + 1 == stream.request.sampling.max_tokens
                self.table.record_output(stream, [1], finished)
                self.served[stream.caller.name] += 1
                if finished:
                    self.table.remove(stream)
        self.table.dispatcher.set_replicas(self._loads)
        self.table.dispatch(self.preempted.append)


def num_running(streams):
    return sum(stream.attempt_id is not None for stream in streams)


def test_short_and_urgent_prompts_pass_a_backlog_and_long_ones_wait():
    router = Router()
    router.send(3500)
    assert num_running(router.send(3000)) == 0
    assert num_running(router.send(20)) == 1
    assert num_running(router.send(3000, priority=-1)) == 1


def test_short_prompts_do_not_take_the_cache_that_a_long_one_has_waited_for():
    router = Router(cache_tokens=1000)
    router.send(500)
    (long,) = router.send(990)
    router.step()
    assert num_running([long]) == 1

    router = Router(cache_tokens=1000)
    router.send(20)
    router.send(1001)
    passing = []
    for _ in range(10):
        passing += router.send(20, max_tokens=1)
        router.step()
    assert 0 < sum(bool(stream.output_tokens) for stream in passing) < 10


def test_the_choices_of_a_long_prompt_go_to_one_replica_at_once():
    streams = Router(replicas="ab").send(3000, n=4)
    assert len({stream.entry.replica for stream in streams}) == 1
    assert num_running(streams) == 4


def test_one_request_keeps_every_slot_only_while_no_other_waits():
    router = Router()
    choices = router.send(n=20)
    assert num_running(choices) == 8
    others = [stream for _ in range(6) for stream in router.send(200)]
    assert (num_running(choices), num_running(others)) == (4, 4)


def test_an_urgent_request_preempts_and_its_victim_resumes_where_it_was():
    router = Router(max_running=2)
    (victim,) = router.send(priority=1)
    router.send()
    router.step()
    assert num_running(router.send(priority=1)) == 0
    assert num_running(router.send(max_tokens=1, priority=-1)) == 1
    assert router.preempted == [victim]
    router.step()
    assert victim.attempt_id and victim.output_tokens == [1]


def test_a_flood_of_urgent_requests_starves_nothing():
    router = Router(max_running=2)
    (patient,) = router.send(max_tokens=100, priority=9)
    for _ in range(400):
        router.send(max_tokens=5, priority=-9)
        router.step()
    assert len(patient.output_tokens) == 100


@pytest.mark.parametrize("share", [1, 3])
@pytest.mark.parametrize("flood_priority", [0, -100])
@pytest.mark.parametrize(
    "shape",
    [{"max_tokens": 40}, {"max_tokens": 3000}, {"prompt_tokens": 1500, "max_tokens": 1}],
    ids=["short answers", "long answers", "long prompts"],
)
def test_a_flood_leaves_another_caller_its_share(shape, flood_priority, share):
    router = Router()
    other = Caller("other", share)
    streams = []
    for step in range(1500):
        while router.send(**shape, priority=flood_priority, caller=FLOODER):
            pass
        if step == 100:
            router.served.clear()
        streams = [stream for stream in streams if stream in router.table]
        while step >= 100 and len(streams) < 8:
            (stream,) = router.send(**shape, caller=other)  # never refused, although the queue is full
            streams.append(stream)
        router.step()
    assert router.served["other"] / router.served.total() == pytest.approx(share / (share + 1), rel=0.1)
    assert len(router.preempted) < 50  # of the 300 requests with short answers


def test_priority_holds_between_callers_that_are_within_their_shares():
    router = Router(max_running=1)
    router.send(caller=FLOODER)
    assert num_running(router.send(caller=OTHER)) == 0
    assert num_running(router.send(priority=-1, caller=OTHER)) == 1


def test_requests_per_minute_allow_a_burst_and_then_a_steady_rate():
    limiter = RateLimiter()
    caller = Caller("a", requests_per_minute=6)
    for _ in range(6):
        assert limiter.check(caller, 100) is None
        limiter.charge("a", 100, requests=1)
    assert limiter.check(caller, 104) == ("requests_per_minute", 6, pytest.approx(6))
    assert limiter.check(Caller("b", requests_per_minute=6), 104) is None
    assert limiter.check(caller, 110.01) is None


def test_tokens_may_be_overdrawn_and_other_routers_count():
    limiter = RateLimiter()
    caller = Caller("a", tokens_per_minute=600)
    limiter.know([caller])
    limiter.follow_peers({"peer": {"a": CallerUsage(9, 10**6)}}, 100)  # from before this router started
    limiter.follow_peers({"peer": {"a": CallerUsage(10, 10**6 + 599)}}, 100)
    assert limiter.check(caller, 100) is None
    limiter.charge("a", 100, tokens=300)
    assert limiter.check(caller, 100) == ("tokens_per_minute", 600, pytest.approx(30))
