"""Who sent a request: the name of its API key, with that key's limits."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Caller:
    name: str
    share: float = 1.0  # its weight when callers compete for capacity
    best_priority: int | None = None  # a request that asks for a lower value gets this one
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None  # prompt and output together

    def allowed_priority(self, requested: int) -> int:
        return requested if self.best_priority is None else max(requested, self.best_priority)


# Whoever has the key in the `api_key` setting, or anyone if the server needs no key.
DEFAULT_CALLER = Caller("default")
