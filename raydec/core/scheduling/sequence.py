"""A request's mutable state inside an engine."""

from raydec.core.request import EngineRequest, Logprob
from raydec.core.scheduling.page_table import PageTable
from raydec.core.scheduling.waiting_queue import QueuePosition
from raydec.core.speculation.proposal import DraftBudget, DraftRequest


class Sequence:
    """A request's tokens so far, and its place in the cache. Only the scheduler changes it.

    Sequences sort by priority, then by arrival, and the last is preempted first. vLLM's counterpart is `Request`.
    """

    def __init__(self, request: EngineRequest, arrival_order: int) -> None:
        assert request.sampling.max_tokens is not None, "the request did not go through resolve_sampling"
        self.request = request
        self.id = request.id
        self.arrival_order = arrival_order
        self.sort_key = (request.priority, arrival_order)
        self.tokens = request.prompt + request.output  # never includes unverified drafts
        self.max_length = len(request.prompt) + request.sampling.max_tokens
        self.page_table = PageTable(cache_salt=request.cache_salt)
        self.num_computed = 0  # leading tokens whose keys and values are in the cache
        self.cached_tokens: int | None = None  # prompt tokens that hit the prefix cache when it was first admitted
        self.is_decoding = False  # it has sampled a token since it was last admitted, so its prefill is over
        self.in_flight = False  # it is in a plan that has not been committed yet
        self.cancelled = False
        self.queue_position: QueuePosition | None = None
        self.protected_length = 0  # until it has this many tokens, a more urgent sequence can't preempt it again
        self.prompt_logprobs: list[Logprob] = []  # gathered over the prefill chunks, for the first update

    def __lt__(self, other: "Sequence") -> bool:
        return self.sort_key < other.sort_key

    @property
    def num_remaining(self) -> int:
        """How many more tokens it may generate."""
        return self.max_length - len(self.tokens)

    @property
    def needs_prompt_logprobs(self) -> bool:
        """Whether the request asked for its prompt's logprobs, and they have not been sent yet."""
        return self.request.return_prompt_logprobs and len(self.tokens) == len(self.request.prompt)

    @property
    def draft_limit(self) -> int:
        """The most draft tokens that anything may propose for its next step.

        A step yields the accepted drafts and one more token, so the drafts stop one short of `max_tokens`.
        `raydec.core.speculation` lists the other decisions on draft depth.
        """
        return min(self.request.max_depth, self.num_remaining - 1)

    def draft_request(self, depth: int, budget: DraftBudget | None) -> DraftRequest:
        """Builds a request for up to `depth` draft tokens, or for `draft_limit` if that is less."""
        request = self.request
        return DraftRequest(
            request_id=self.id,
            tokens=self.tokens,
            prompt_length=len(request.prompt),
            sampling=request.sampling,
            choice=request.choice,
            depth=min(depth, self.draft_limit),
            budget=budget,
            drafter=request.drafter,
            cache_salt=request.cache_salt,
            pages=self.page_table.pages,
        )
