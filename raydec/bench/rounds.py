"""Runs a benchmark in alternating rounds, so that a drift in the machine's speed affects all contenders equally."""

import itertools
import random
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from raydec.bench.workloads import Chat, Workloads
from raydec.core.request import RequestUpdate

_WARM_UP_CHAT = [{"role": "user", "content": "Count from one to twenty in words."}]
_WARM_UP_TOKENS = 16


@dataclass(frozen=True, kw_only=True)
class RequestTiming:
    """What was measured of one request. Times are in seconds, all on one clock."""

    sent_at: float
    prompt_tokens: int
    first_token_at: float = 0.0
    last_token_at: float = 0.0
    output_tokens: int = 0
    accepted_tokens: int | None = 0  # accepted draft tokens, or None if the server doesn't report them
    gap_seconds: tuple[float, ...] = ()  # between each chunk of its stream and the next

    def with_update(self, update: RequestUpdate, now: float) -> "RequestTiming":
        """Returns this timing with one more output of an engine in this process."""
        return replace(
            self,
            first_token_at=self.first_token_at if self.output_tokens else now,
            last_token_at=now,
            output_tokens=self.output_tokens + len(update.tokens),
            accepted_tokens=(self.accepted_tokens or 0) + update.speculation.accepted,
        )


class Contender(Protocol):
    """One of the servers or configurations that a benchmark compares."""

    name: str

    def run(self, chats: list[Chat], streams: int, max_tokens: int) -> list[RequestTiming]:
        """Completes all of the chats, `streams` at a time."""


class OpenLoopContender(Contender, Protocol):
    def run_at(self, chats: list[Chat], arrival_seconds: list[float], max_tokens: int) -> list[RequestTiming]:
        """Sends each chat at its time, whatever has become of the others. Leaves out those that are refused."""


@dataclass(frozen=True)
class Measurement:
    """One contender's requests in one round, for one workload at one concurrency, or at one rate with `streams` 0."""

    contender: str
    workload: str
    streams: int
    timings: list[RequestTiming]
    rate: float | None = None  # arrivals per second
    num_refused: int = 0
    min_seconds: float = 0.0  # it counts as lasting this long even if its last request ended sooner


def _warm_up(contenders: Sequence[Contender], max_tokens: int) -> None:
    for contender in contenders:
        contender.run([_WARM_UP_CHAT], 1, min(max_tokens, _WARM_UP_TOKENS))


def run_rounds(
    contenders: Sequence[Contender],
    workloads: Workloads,
    concurrencies: Sequence[int],
    rounds: int,
    max_tokens: int,
    requests_per_stream: int = 1,
) -> Iterator[Measurement]:
    """Warms every contender up, and then measures each on every workload and concurrency, `rounds` times.

    All contenders get the same prompts, and their order is reversed in every other round. A workload's prompts are
    used in order, and are reused only once they run out.
    """
    _warm_up(contenders, max_tokens)
    num_used: Counter[str] = Counter()
    for round_index, streams, workload in itertools.product(range(rounds), concurrencies, workloads):
        prompts = workloads[workload]
        chats = [prompts[(num_used[workload] + index) % len(prompts)] for index in range(streams * requests_per_stream)]
        num_used[workload] += len(chats)
        for contender in reversed(contenders) if round_index % 2 else contenders:
            yield Measurement(contender.name, workload, streams, contender.run(chats, streams, max_tokens))


def run_open_loop_rounds(
    contenders: Sequence[OpenLoopContender],
    workloads: Workloads,
    rates: Sequence[float],
    rounds: int,
    max_tokens: int,
    seconds: float,
) -> Iterator[Measurement]:
    """Like `run_rounds`, with Poisson arrivals at each rate for `seconds`. All contenders get the same times."""
    _warm_up(contenders, max_tokens)
    rng = random.Random(0)
    endless_prompts = {workload: itertools.cycle(prompts) for workload, prompts in workloads.items()}
    for round_index, rate, workload in itertools.product(range(rounds), rates, workloads):
        # Given their number, the arrivals of a Poisson process are uniform. Fixing it makes the offered rate exact.
        arrivals = sorted(rng.uniform(0, seconds) for _ in range(max(round(rate * seconds), 1)))
        chats = list(itertools.islice(endless_prompts[workload], len(arrivals)))
        for contender in reversed(contenders) if round_index % 2 else contenders:
            timings = contender.run_at(chats, arrivals, max_tokens)
            yield Measurement(contender.name, workload, 0, timings, rate, len(chats) - len(timings), seconds)
