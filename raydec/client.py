"""Transports for the `openai` and `anthropic` clients that resume a broken stream, unseen by the caller.

    client = OpenAI(base_url=URL, http_client=DefaultHttpxClient(transport=ResumingTransport()))

This file needs only httpx2, which both clients use, so it can be copied to a machine without raydec.
"""

import asyncio
import re
import time
from collections.abc import AsyncIterator, Iterator

import httpx2

_EVENT_END = b"\n\n"
_ID_LINE = re.compile(rb"^id: (.*)$", re.MULTILINE)
_FRAMING_HEADERS = ("content-encoding", "content-length")
_FIRST_DELAY_SECONDS = 0.1
_MAX_DELAY_SECONDS = 2.0
_MAX_FRUITLESS_CONNECTIONS = 32  # in a row, that a server accepted and that broke before a new event
_LIMITS = httpx2.Limits(max_connections=1000, max_keepalive_connections=100)  # as in the clients' own transports


def _is_event_stream(response: httpx2.Response) -> bool:
    return response.status_code == 200 and response.headers.get("content-type", "").startswith("text/event-stream")


def _around(response: httpx2.Response, stream: httpx2.SyncByteStream | httpx2.AsyncByteStream) -> httpx2.Response:
    """The stream's bytes are already decoded, and may be more than this one connection brings."""
    headers = [(name, value) for name, value in response.headers.items() if name not in _FRAMING_HEADERS]
    return httpx2.Response(response.status_code, headers=headers, stream=stream, extensions=response.extensions)


class _Resumption:
    """One stream's progress over all of its connections. It does no I/O, so both transports share it."""

    def __init__(self, request: httpx2.Request, max_outage_seconds: float) -> None:
        self.has_ended = False
        self.problem = "the connection closed"
        self._request = request
        self._max_outage_seconds = max_outage_seconds
        self._last_id: bytes | None = None
        self._unfinished_event = b""
        self._broken_at: float | None = None
        self._delay = _FIRST_DELAY_SECONDS
        self._num_fruitless = 0

    def on_connected(self) -> None:
        """The outage is over, though the server may need a long time to catch up with the stream."""
        self._broken_at = None
        self._num_fruitless += 1

    def whole_events(self, data: bytes) -> bytes:
        """Returns the events that `data` completes, but for an error that asks for a retry."""
        *events, self._unfinished_event = (self._unfinished_event + data).split(_EVENT_END)
        kept = []
        for event in events:
            found = _ID_LINE.search(event)
            if found and found[1].endswith(b".retry"):
                self.problem = "the server could not go on"
                continue
            kept.append(event + _EVENT_END)
            self._last_id = found[1] if found else None
            self.has_ended = not found or found[1].endswith(b".end")  # a stream without ids is never resumed
            self._num_fruitless = 0
        return b"".join(kept)

    def next_delay(self) -> float:
        """Returns how long to wait before the next connection, or raises if the outage has lasted too long."""
        if self._num_fruitless >= _MAX_FRUITLESS_CONNECTIONS:
            raise httpx2.ReadError(f"the stream was not resumed in {self._num_fruitless} connections: {self.problem}")
        if self._broken_at is None:
            self._broken_at = time.monotonic()
            self._delay = _FIRST_DELAY_SECONDS
        elif time.monotonic() - self._broken_at > self._max_outage_seconds:
            raise httpx2.ReadError(f"the stream was not resumed in {self._max_outage_seconds:g} s: {self.problem}")
        else:
            self._delay = min(2 * self._delay, _MAX_DELAY_SECONDS)
        return self._delay

    def on_error(self, error: httpx2.TransportError) -> None:
        if self.has_ended and self._last_id is None:
            raise error
        self.problem = str(error) or type(error).__name__

    def next_request(self) -> httpx2.Request:
        self._unfinished_event = b""
        original = self._request
        headers = original.headers.copy()
        if self._last_id:
            headers["Last-Event-ID"] = self._last_id.decode()
        return httpx2.Request(
            original.method, original.url, headers=headers, content=original.content, extensions=original.extensions
        )

    def on_refusal(self, response: httpx2.Response) -> None:
        """Raises unless the refusal may pass. A proxy that has just started answers 404 until it has its routes."""
        self.problem = f"{response.status_code} {response.text:.300}"
        if response.status_code not in (404, 429) and response.status_code < 500:
            raise httpx2.DecodingError(f"the server refused to resume the stream: {self.problem}")


class _Stream(httpx2.SyncByteStream):
    def __init__(self, inner: httpx2.BaseTransport, response: httpx2.Response, resumption: _Resumption) -> None:
        self._inner = inner
        self._response = response
        self._resumption = resumption

    def __iter__(self) -> Iterator[bytes]:
        while True:
            try:
                for data in self._response.iter_bytes():
                    yield self._resumption.whole_events(data)
            except httpx2.TransportError as error:
                self._resumption.on_error(error)
            self._response.close()
            if self._resumption.has_ended:
                return
            self._reconnect()

    def _reconnect(self) -> None:
        while True:
            time.sleep(self._resumption.next_delay())
            try:
                self._response = self._inner.handle_request(self._resumption.next_request())
                if _is_event_stream(self._response):
                    self._resumption.on_connected()
                    return
                self._response.read()
                self._resumption.on_refusal(self._response)
            except httpx2.TransportError as error:
                self._resumption.on_error(error)

    def close(self) -> None:
        self._response.close()


class ResumingTransport(httpx2.BaseTransport):
    """Sends requests through `inner`, and resumes a stream that breaks, for up to `max_outage_seconds` each time."""

    def __init__(self, inner: httpx2.BaseTransport | None = None, max_outage_seconds: float = 120) -> None:
        self._inner = inner or httpx2.HTTPTransport(limits=_LIMITS)
        self._max_outage_seconds = max_outage_seconds

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        request.read()
        response = self._inner.handle_request(request)
        if not _is_event_stream(response):
            return response
        return _around(response, _Stream(self._inner, response, _Resumption(request, self._max_outage_seconds)))

    def close(self) -> None:
        self._inner.close()


class _AsyncStream(httpx2.AsyncByteStream):
    def __init__(self, inner: httpx2.AsyncBaseTransport, response: httpx2.Response, resumption: _Resumption) -> None:
        self._inner = inner
        self._response = response
        self._resumption = resumption

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while True:
            try:
                async for data in self._response.aiter_bytes():
                    yield self._resumption.whole_events(data)
            except httpx2.TransportError as error:
                self._resumption.on_error(error)
            await self._response.aclose()
            if self._resumption.has_ended:
                return
            await self._reconnect()

    async def _reconnect(self) -> None:
        while True:
            await asyncio.sleep(self._resumption.next_delay())
            try:
                self._response = await self._inner.handle_async_request(self._resumption.next_request())
                if _is_event_stream(self._response):
                    self._resumption.on_connected()
                    return
                await self._response.aread()
                self._resumption.on_refusal(self._response)
            except httpx2.TransportError as error:
                self._resumption.on_error(error)

    async def aclose(self) -> None:
        await self._response.aclose()


class AsyncResumingTransport(httpx2.AsyncBaseTransport):
    """`ResumingTransport` for the asynchronous clients."""

    def __init__(self, inner: httpx2.AsyncBaseTransport | None = None, max_outage_seconds: float = 120) -> None:
        self._inner = inner or httpx2.AsyncHTTPTransport(limits=_LIMITS)
        self._max_outage_seconds = max_outage_seconds

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        await request.aread()
        response = await self._inner.handle_async_request(request)
        if not _is_event_stream(response):
            return response
        return _around(response, _AsyncStream(self._inner, response, _Resumption(request, self._max_outage_seconds)))

    async def aclose(self) -> None:
        await self._inner.aclose()
