"""Reads request bodies within a deadline, and within one memory budget that all of them share."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from starlette.requests import ClientDisconnect, Request

from raydec.api.backend import ApiError

MAX_BODY_BYTES = 16 << 20


@dataclass(eq=False)
class _Body:
    caller: str
    timer: asyncio.Timeout  # expiring it interrupts the request
    num_bytes: int = 0


class BodyBudget:
    """Counts bytes as they arrive, so a connection that only promises a large body holds nothing.

    When the budget is full, the caller who holds most loses their largest body. So uploads that never finish can't
    keep an ordinary request out.
    """

    def __init__(self, max_bytes: int, timeout_seconds: float) -> None:
        self.num_bytes = 0
        self._max_bytes = max_bytes
        self._timeout_seconds = timeout_seconds
        self._bodies: set[_Body] = set()

    @asynccontextmanager
    async def read(self, http_request: Request, caller: str) -> AsyncIterator[bytes]:
        """Yields the body, which counts until the block ends. Raises ApiError, perhaps from an `await` in the block."""
        declared = http_request.headers.get("content-length", "")
        _check_size(float(declared) if declared.isdecimal() else 0)
        body = _Body(caller, asyncio.timeout(self._timeout_seconds))
        try:
            async with body.timer:
                self._bodies.add(body)
                raw = await self._receive(http_request, body)
                body.timer.reschedule(None)
                yield raw
        except TimeoutError:
            if body not in self._bodies:
                raise self._full_error() from None
            message = f"the body did not arrive within {self._timeout_seconds:g} s (body_timeout_seconds)"
            raise ApiError(408, "body_timeout", message) from None
        except ClientDisconnect:
            raise ApiError(400, "invalid_value", "the client left before the end of the body", "body") from None
        finally:
            self._release(body)

    async def _receive(self, http_request: Request, body: _Body) -> bytes:
        pieces: list[bytes] = []
        try:
            async for piece in http_request.stream():
                _check_size(body.num_bytes + len(piece))
                self._add(body, len(piece))
                pieces.append(piece)
            return b"".join(pieces)
        finally:
            pieces.clear()  # an exception's traceback would keep them until the next full garbage collection

    def _add(self, body: _Body, num_bytes: int) -> None:
        if body in self._bodies:
            body.num_bytes += num_bytes
            self.num_bytes += num_bytes
        while self.num_bytes > self._max_bytes:
            by_caller = Counter[str]()
            for each in self._bodies:
                by_caller[each.caller] += each.num_bytes
            largest = max(self._bodies, key=lambda each: (by_caller[each.caller], each.num_bytes))
            self._release(largest)
            if largest is not body and not largest.timer.expired():
                largest.timer.reschedule(0)
        if body not in self._bodies:
            raise self._full_error()

    def _release(self, body: _Body) -> None:
        if body in self._bodies:
            self._bodies.remove(body)
            self.num_bytes -= body.num_bytes

    def _full_error(self) -> ApiError:
        message = (
            f"request bodies fill the {self._max_bytes >> 20} MiB that they share (body_memory_mb); try again soon"
        )
        return ApiError(503, "body_memory_full", message)


def _check_size(num_bytes: float) -> None:
    if num_bytes > MAX_BODY_BYTES:
        raise ApiError(413, "body_too_large", f"the body is over the limit of {MAX_BODY_BYTES >> 20} MiB")
