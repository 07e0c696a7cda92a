"""The interface between the HTTP API and whatever runs its requests. In a deployment, that is the router."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from raydec.core.errors import RequestError
from raydec.core.request import SpeculationStats
from raydec.core.routing.caller import Caller
from raydec.inputs.request import ProcessedRequest
from raydec.text.stream import Delta


class ApiError(Exception):
    """An error for the client. Each wire format renders it in its own error body.

    `status` is the HTTP status, `code` is a stable name that clients may match, and `param` is the field at fault.
    """

    def __init__(
        self, status: int, code: str, message: str, param: str | None = None, retry_after_seconds: float = 0.0
    ) -> None:
        super().__init__(status, code, message, param, retry_after_seconds)  # which is what unpickling passes
        self.message = message
        self.retry_after_seconds = retry_after_seconds
        self.status = status
        self.code = code
        self.param = param

    @classmethod
    def of(cls, error: RequestError) -> "ApiError":
        return cls(400, error.code, str(error), error.field)

    def __str__(self) -> str:
        return self.message


@dataclass(frozen=True)
class Usage:
    """A request's token counts. Output is summed over all choices, and each prompt is counted once."""

    prompt_tokens: int
    cached_tokens: int  # the prompt tokens that were found in the prefix cache
    completion_tokens: int
    speculation: SpeculationStats
    reasoning_tokens: int = 0
    accepted_prediction_tokens: int = 0
    rejected_prediction_tokens: int = 0


class RequestOutput(Protocol):
    """The output of one running request."""

    async def next(self) -> dict[int, Delta]:
        """Waits for new output, and returns it by choice index. Returns {} at the end. May raise ApiError."""

    async def complete(self) -> dict[int, Delta]:
        """Waits for the end, and returns each choice's whole output. May raise ApiError."""

    def usage(self) -> Usage:
        """Returns the counts so far."""

    def close(self) -> None:
        """Cancels any choice that is still running. It may be called more than once."""


class Backend(Protocol):
    def admit(self, caller: Caller, /) -> None:
        """Counts a request against its caller's limits, before its body is read. Raises ApiError to refuse it."""

    def start(self, request: ProcessedRequest, /) -> RequestOutput:
        """Queues a request. Raises ApiError to refuse it."""

    def on_refusal(self, error: ApiError, caller: Caller | None, headers: Mapping[str, str], /) -> None:
        """Logs and counts a request that never reached `start`. It has no caller if its key was wrong."""

    def accepting(self) -> bool:
        """Returns whether a new request would be served, for /health."""

    def num_replicas(self) -> int:
        """Returns how many replicas are starting or ready."""

    def status(self) -> dict[str, Any]:
        """Returns the body of /status."""

    async def metrics(self) -> str:
        """Returns the body of /metrics, in Prometheus's text format."""
