"""A request's state inside an engine. Only the scheduler changes it."""

from raydec.core.request import EngineRequest, Logprob
from raydec.core.scheduling.page_pool import PageTable


class Sequence:
    def __init__(self, request: EngineRequest, arrival: int) -> None:
        assert request.sampling.max_tokens is not None, "the request was not settled"
        self.request, self.id = request, request.id
        self.sort_key = (request.priority, arrival)
        self.tokens = request.prompt + request.output
        self.max_length = len(request.prompt) + request.sampling.max_tokens
        self.page_table = PageTable()
        self.num_computed = 0  # tokens whose keys and values are cached
        self.cached_tokens: int | None = None  # its prefix hit when first admitted
        self.decoding = False  # it has had a token since it was last admitted
        self.in_flight = False
        self.cancelled = False
        self.prompt_logprobs: list[Logprob] = []

    def __lt__(self, other: "Sequence") -> bool:
        return self.sort_key < other.sort_key

    @property
    def remaining(self) -> int:
        return self.max_length - len(self.tokens)

    @property
    def scoring(self) -> bool:
        """Its prompt's logprobs are still to be sent."""
        return self.request.score_prompt and len(self.tokens) == len(self.request.prompt)

    @property
    def draft_limit(self) -> int:
        """A step yields one token more than it accepts."""
        return min(self.request.max_depth, self.remaining - 1)
