"""Gives every contender the same prompts in turn, so that a change in the machine's speed falls on all alike."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from raydec.bench.workloads import Chat, Workloads
from raydec.core.request import RequestUpdate

_WARM_UP = [[{"role": "user", "content": "Count from one to twenty in words."}]]


@dataclass(frozen=True)
class Sample:
    """One answer. Times are seconds on one clock."""

    sent: float
    first_token: float
    last_token: float
    prompt_tokens: int
    tokens: int
    accepted: int | None  # drafts, where the server says

    def extended(self, update: RequestUpdate, now: float) -> "Sample":
        """For an engine in this process."""
        tokens, accepted = self.tokens + len(update.tokens), (self.accepted or 0) + update.speculation.accepted
        return Sample(self.sent, self.first_token if self.tokens else now, now, self.prompt_tokens, tokens, accepted)


class Contender(Protocol):
    name: str

    def run(self, chats: list[Chat], streams: int, max_tokens: int) -> list[Sample]:
        """Answers them all, `streams` at a time."""


@dataclass(frozen=True)
class Turn:
    contender: str
    workload: str
    streams: int
    samples: list[Sample]


def run_rounds(
    contenders: Sequence[Contender],
    workloads: Workloads,
    concurrencies: Sequence[int],
    rounds: int,
    max_tokens: int,
    requests_a_stream: int = 1,
) -> Iterator[Turn]:
    """Each turn takes the workload's next prompts, and starts again at the first when they run out."""
    for contender in contenders:
        contender.run(_WARM_UP, 1, min(max_tokens, 16))
    used: Counter[str] = Counter()
    for number, streams, (name, prompts) in itertools.product(range(rounds), concurrencies, workloads.items()):
        chats = [prompts[(used[name] + index) % len(prompts)] for index in range(streams * requests_a_stream)]
        used[name] += len(chats)
        for contender in reversed(contenders) if number % 2 else contenders:
            yield Turn(contender.name, name, streams, contender.run(chats, streams, max_tokens))
