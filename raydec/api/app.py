"""The HTTP routes."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from fastapi import FastAPI, Request
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import JSONResponse, PlainTextResponse, Response

from raydec.api.access import RequireKey
from raydec.api.backend import ApiError, Backend
from raydec.api.console import add_console
from raydec.api.input_processor import InputProcessor, Order
from raydec.api.openai.chat_schemas import ChatBody, TokenizeBody
from raydec.api.openai.response_builder import ResponseBuilder
from raydec.api.openai.schemas import Body, CompletionBody, DetokenizeBody
from raydec.api.openapi import describe_bodies
from raydec.api.streaming import StreamingResponse, error_response
from raydec.core.errors import RequestError
from raydec.core.settings import ServeSettings

MAX_BODY_BYTES = 16 << 20
_INLINE_BYTES = 16 << 10  # a larger body is read in a thread, so that other streams keep flowing
_KEPT_HEADERS = ("traceparent", "tracestate", "x-request-id")  # Serve's proxy supplies the last, and sends it back

B = TypeVar("B", bound=Body)
T = TypeVar("T")


async def _read(request: Request) -> bytes:
    raw = bytearray()
    async for piece in request.stream():
        raw += piece
        if len(raw) > MAX_BODY_BYTES:
            raise ApiError(413, "body_too_large", f"the body is over the limit of {MAX_BODY_BYTES >> 20} MiB")
    return bytes(raw)


async def _on_error(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestError):
        error = ApiError(400, "invalid_value", str(error), error.field)
    elif isinstance(error, HTTPException):
        error = ApiError(error.status_code, "unknown_route", f"{error.detail}: {request.method} {request.url.path}")
    return error_response(error if isinstance(error, ApiError) else ApiError(500, "internal_error", "internal error"))


class _Routes:
    def __init__(self, backend: Backend, settings: ServeSettings, input_processor: InputProcessor) -> None:
        self._backend, self._input_processor, self._name = backend, input_processor, settings.served_name
        self._names = {name.rstrip("/") for name in (settings.model, settings.served_name)}
        self._card = {
            "id": self._name, "object": "model", "created": int(time.time()), "owned_by": "raydec",
            "max_model_len": input_processor.limits.max_model_len,
        }  # fmt: skip

    async def chat(self, request: Request) -> Response:
        return await self._complete(await self._take(request, ChatBody, self._input_processor.chat), request)

    async def completions(self, request: Request) -> Response:
        return await self._complete(
            await self._take(request, CompletionBody, self._input_processor.completion), request
        )

    async def tokenize(self, request: Request) -> Response:
        return await self._take(request, TokenizeBody, lambda body: JSONResponse(self._input_processor.tokenize(body)))

    async def detokenize(self, request: Request) -> Response:
        return await self._take(
            request, DetokenizeBody, lambda body: JSONResponse(self._input_processor.detokenize(body))
        )

    async def models(self) -> Response:
        return JSONResponse({"object": "list", "data": [self._card]})

    async def model(self, name: str) -> Response:
        self._check_model(name)
        return JSONResponse(self._card)

    async def health(self) -> Response:
        if self._backend.accepting():
            return JSONResponse({"status": "ok"})
        raise ApiError(503, "not_ready", "the replicas are starting, or the queue is full")

    async def status(self) -> Response:
        return JSONResponse(self._backend.status())

    async def metrics(self) -> Response:
        return PlainTextResponse(await self._backend.metrics(), media_type="text/plain; version=0.0.4")

    def _check_model(self, name: str | None) -> None:
        if name is not None and name.rstrip("/") not in self._names:
            raise ApiError(404, "model_not_found", f"model {name!r:.200} is not served here; {self._name} is", "model")

    async def _take(self, request: Request, kind: type[B], use: Callable[[B], T]) -> T:
        def read() -> T:
            self._check_model((body := kind.parse(raw)).model)
            return use(body)

        raw = await _read(request)
        return (
            read()
            if len(raw) <= _INLINE_BYTES
            else await asyncio.wrap_future(self._input_processor.threads.submit(read))
        )

    async def _complete(self, order: Order, request: Request) -> Response:
        headers = {name: request.headers[name] for name in _KEPT_HEADERS if name in request.headers}
        call = replace(order.call, headers=headers, grammar=await self._input_processor.grammar(order))
        return StreamingResponse(
            self._backend, call, ResponseBuilder(call, order.style, self._name, self._input_processor.tokenizer)
        )


def create_app(
    backend: Backend, settings: ServeSettings, input_processor: InputProcessor, key_digest: bytes | None
) -> FastAPI:
    routes = _Routes(backend, settings, input_processor)
    handlers: dict[Any, Any] = dict.fromkeys((RequestError, ApiError, HTTPException, Exception), _on_error)
    app = FastAPI(title="raydec", docs_url=None, redoc_url=None, exception_handlers=handlers)
    posts: dict[str, tuple[Callable[..., Any], type[Body]]] = {
        "/v1/chat/completions": (routes.chat, ChatBody),
        "/v1/completions": (routes.completions, CompletionBody),
        "/tokenize": (routes.tokenize, TokenizeBody),
        "/detokenize": (routes.detokenize, DetokenizeBody),
    }
    for path, (route, _) in posts.items():
        app.post(path)(route)
    app.get("/v1/models")(routes.models)
    app.get("/v1/models/{name:path}")(routes.model)
    app.get("/health")(routes.health)
    app.get("/status")(routes.status)
    app.get("/metrics")(routes.metrics)
    add_console(app)
    describe_bodies(app, {path: body for path, (_, body) in posts.items()})
    if key_digest:
        app.add_middleware(RequireKey, digest=key_digest)
    if settings.origins:  # outermost, since a browser's preflight has no key
        exposed = ["x-request-id", "retry-after"]
        app.add_middleware(CORSMiddleware, settings.origins, ["GET", "POST"], ["*"], expose_headers=exposed)
    return app
