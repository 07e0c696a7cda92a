"""Each caller's limits on requests and tokens per minute, as token buckets that hold one minute's worth."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from raydec.core.routing.caller import Caller

_MINUTE_SECONDS = 60.0


@dataclass
class CallerUsage:
    """What one caller has used through one router, since that started."""

    requests: int = 0
    tokens: int = 0


class LimitReached(NamedTuple):
    limit: str  # its name in the file of API keys
    per_minute: int
    wait_seconds: float


@dataclass
class _Bucket:
    used: float = 0.0  # it drains at the limit's rate
    updated_at: float = 0.0

    def drain(self, per_minute: int | None, now: float) -> None:
        drained = (now - self.updated_at) * per_minute / _MINUTE_SECONDS if per_minute else self.used
        self.used = max(self.used - drained, 0.0)
        self.updated_at = now


class RateLimiter:
    """An answer's length isn't known at the start, so a request is let in while any tokens are left, and may overdraw.

    The limits hold for the whole deployment, because each router also counts what the others publish.
    """

    def __init__(self) -> None:
        self.usage: defaultdict[str, CallerUsage] = defaultdict(CallerUsage)  # by caller name
        self._callers: dict[str, Caller] = {}
        self._requests: defaultdict[str, _Bucket] = defaultdict(_Bucket)
        self._tokens: defaultdict[str, _Bucket] = defaultdict(_Bucket)
        self._peer_usage: Mapping[str, Mapping[str, CallerUsage]] = {}

    def check(self, caller: Caller, now: float) -> LimitReached | None:
        """Returns the limit that keeps this caller from starting a request, if any."""
        self._callers[caller.name] = caller
        self._drain(caller.name, now)
        for limit, per_minute, bucket in (
            ("requests_per_minute", caller.requests_per_minute, self._requests[caller.name]),
            ("tokens_per_minute", caller.tokens_per_minute, self._tokens[caller.name]),
        ):
            if per_minute and (excess := bucket.used + 1 - per_minute) > 0:
                return LimitReached(limit, per_minute, excess * _MINUTE_SECONDS / per_minute)
        return None

    def charge(self, name: str, now: float, *, requests: int = 0, tokens: int = 0) -> None:
        usage = self.usage[name]
        usage.requests += requests
        usage.tokens += tokens
        self._fill(name, now, requests, tokens)

    def follow_peers(self, peer_usage: Mapping[str, Mapping[str, CallerUsage]], now: float) -> None:
        """Takes each other router's `usage`, and counts what it has added since the last call."""
        for router in peer_usage.keys() & self._peer_usage.keys():
            for name, usage in peer_usage[router].items():
                before = self._peer_usage[router].get(name, CallerUsage())
                self._fill(name, now, usage.requests - before.requests, usage.tokens - before.tokens)
        self._peer_usage = peer_usage

    def know(self, callers: list[Caller]) -> None:
        """Tells it the limits of callers that may so far have used only other routers."""
        self._callers = {caller.name: caller for caller in callers}

    def _fill(self, name: str, now: float, requests: int, tokens: int) -> None:
        self._drain(name, now)
        self._requests[name].used += requests
        self._tokens[name].used += tokens

    def _drain(self, name: str, now: float) -> None:
        caller = self._callers.get(name) or Caller(name)
        self._requests[name].drain(caller.requests_per_minute, now)
        self._tokens[name].drain(caller.tokens_per_minute, now)
