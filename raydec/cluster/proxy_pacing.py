"""Middleware for Serve's HTTP proxy, which would otherwise take in bodies as fast as clients can send them.

The proxy passes on whatever it has read, whether or not the router wants it, so only here can TCP slow a client down.
`RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH` names `middleware`.
"""

import asyncio
from contextlib import suppress

from starlette.datastructures import Headers
from starlette.middleware import Middleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from raydec.cluster.process_tuning import return_free_memory_forever

_BYTES_PER_SECOND = 32 << 20  # for all bodies together, past the first part of each
_UNPACED_BYTES = 64 << 10
_START_COST_BYTES = 256 << 10  # starting a request in Serve takes about as long as passing on this much
_DISCARD_SECONDS = 5.0  # how long a refused body is still read, since many clients read no answer until it is sent
_SEND_TIMEOUT_SECONDS = 60.0  # a client that reads nothing for this long is disconnected, which cancels its request


class _Exchange:
    """One request's `receive` and `send`."""

    def __init__(self, pacing: "Pacing", scope: Scope, receive: Receive, send: Send) -> None:
        self._pacing = pacing
        self._receive = receive
        self._send = send
        self._num_bytes = 0
        headers = Headers(scope=scope)
        self._has_unread_body = headers.get("content-length", "0") != "0" or "transfer-encoding" in headers
        declared = headers.get("content-length", "")
        self.is_large = declared.isdecimal() and float(declared) > _UNPACED_BYTES
        self.was_refused_early = False

    async def receive(self) -> Message:
        if self._has_unread_body and self._num_bytes > _UNPACED_BYTES:
            await self._pacing.wait_for_turn()
        message = await self._receive()
        num_bytes = len(message.get("body", b""))
        self._has_unread_body = self._has_unread_body and message.get("more_body", False)
        self._num_bytes += num_bytes
        if self._num_bytes > _UNPACED_BYTES:
            self._pacing.charge(num_bytes)
        return message

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            headers = list(message.get("headers", ()))
            # With a length, the client has the whole answer even though the response is held open.
            self.was_refused_early = self._has_unread_body and "content-length" in Headers(raw=headers)
            if self.was_refused_early:
                message = {**message, "headers": [*headers, (b"connection", b"close")]}
        elif self.was_refused_early:
            message = {**message, "more_body": True}
        async with asyncio.timeout(_SEND_TIMEOUT_SECONDS):
            await self._send(message)

    async def discard_body_and_close(self) -> None:
        """The server would discard the rest itself, but at full speed and with no end."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_DISCARD_SECONDS):
                while self._has_unread_body:
                    await self.receive()
        await self._send({"type": "http.response.body", "body": b""})


class Pacing:
    """Reads large bodies in turns, at a limited rate in all."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._turn = asyncio.Lock()
        self._free_at = 0.0  # on the event loop's clock
        self._trimming: asyncio.Task[None] | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        self._trimming = self._trimming or asyncio.create_task(return_free_memory_forever())
        exchange = _Exchange(self, scope, receive, send)
        if exchange.is_large:
            await self.wait_for_turn()
            self.charge(_START_COST_BYTES)
        with suppress(TimeoutError):  # the server closes a connection whose response is left unfinished
            await self._app(scope, exchange.receive, exchange.send)
        if exchange.was_refused_early:
            await exchange.discard_body_and_close()

    def charge(self, num_bytes: int) -> None:
        self._free_at = max(self._free_at, asyncio.get_running_loop().time()) + num_bytes / _BYTES_PER_SECOND

    async def wait_for_turn(self) -> None:
        async with self._turn:
            await asyncio.sleep(self._free_at - asyncio.get_running_loop().time())


def middleware() -> list[Middleware]:
    return [Middleware(Pacing)]
