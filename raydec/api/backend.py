"""What the routes need from whoever serves them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from raydec.core.request import Speculation
from raydec.core.sampling import SamplingParams
from raydec.text.parsers.chat_format import ParserOptions
from raydec.text.stream import Delta


class ApiError(Exception):
    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    def body(self) -> dict[str, Any]:
        kind = (
            "rate_limit_error"
            if self.status == 429
            else "server_error"
            if self.status >= 500
            else "invalid_request_error"
        )
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


@dataclass(frozen=True)
class ProcessedRequest:
    """One checked API call. Its choices are numbered prompt by prompt, `n` to each."""

    id: str
    chat: bool
    prompts: list[tuple[list[int], SamplingParams]]
    n: int
    max_depth: int | None
    priority: int
    deadline_seconds: float | None
    headers: Mapping[str, str]  # the trace context, and the HTTP request's id
    drafter: str | None = None
    parser_options: ParserOptions | None = None  # where answers have markup to read
    grammar: str | None = None
    prediction: list[int] = field(default_factory=list)
    score_prompt: bool = False


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    speculation: Speculation
    reasoning_tokens: int = 0
    accepted_prediction_tokens: int = 0
    rejected_prediction_tokens: int = 0


class OutputStream(Protocol):
    async def next(self) -> dict[int, Delta]:
        """All that has arrived, by choice, once there is any. Empty at the end. May raise ApiError."""

    def usage(self) -> Usage: ...

    def close(self) -> None:
        """Stops whatever is still running. Safe to call twice."""


class Backend(Protocol):
    def start(self, call: ProcessedRequest) -> OutputStream:
        """May raise ApiError."""

    def accepting(self) -> bool: ...

    def status(self) -> dict[str, Any]: ...

    async def metrics(self) -> str: ...
