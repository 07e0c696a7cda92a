"""Sends an answer, whole or as server-sent events, and stops it however the exchange ends."""

import asyncio
import json
from typing import Any

from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from raydec.api.backend import ApiError, Backend, OutputStream, ProcessedRequest
from raydec.api.openai.response_builder import ResponseBuilder
from raydec.text.stream import Delta

_RETRY_AFTER_SECONDS = 2


def error_response(error: ApiError) -> JSONResponse:
    headers = {"Retry-After": str(_RETRY_AFTER_SECONDS)} if error.status in (429, 503) else None
    return JSONResponse(error.body(), error.status, headers)


def _events(payloads: list[dict[str, Any]]) -> bytes:
    # ASCII, since some clients end a line at U+2028 and its kin.
    return "".join(f"data: {json.dumps(payload, separators=(',', ':'))}\n\n" for payload in payloads).encode()


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


class StreamingResponse(Response):
    """The status line waits for the first token, so that a request that never starts gets a real error."""

    def __init__(self, backend: Backend, call: ProcessedRequest, responses: ResponseBuilder) -> None:
        super().__init__()
        self._backend, self._call, self._responses = backend, call, responses

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        sending = asyncio.ensure_future(self._send(scope, receive, send))
        leaving = asyncio.ensure_future(_disconnection(receive))
        try:
            await asyncio.wait((sending, leaving), return_when=asyncio.FIRST_COMPLETED)
            if sending.done():
                sending.result()
        finally:
            sending.cancel()
            leaving.cancel()

    async def _send(self, scope: Scope, receive: Receive, send: Send) -> None:
        answer = None
        try:
            answer = self._backend.start(self._call)
            deltas = await answer.next()
            if self._responses.style.stream:
                await self._send_events(answer, deltas, send)
                return
            while later := await answer.next():
                for index, delta in later.items():
                    deltas.setdefault(index, Delta()).extend(delta)
            response = JSONResponse(self._responses.whole(deltas, answer.usage()))
        except ApiError as error:
            response = error_response(error)
        finally:
            if answer:
                answer.close()
        await response(scope, receive, send)

    async def _send_events(self, answer: OutputStream, deltas: dict[int, Delta], send: Send) -> None:
        headers = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        try:
            while deltas:
                if chunks := self._responses.chunks(deltas, answer.usage):
                    await send({"type": "http.response.body", "body": _events(chunks), "more_body": True})
                deltas = await answer.next()
            ending = [self._responses.usage_chunk(answer.usage())] if self._responses.style.usage else []
        except ApiError as error:
            ending = [error.body()]
        await send({"type": "http.response.body", "body": _events(ending) + b"data: [DONE]\n\n"})
