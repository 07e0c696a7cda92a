"""The HTTP routes."""

import asyncio
import secrets
import time
from collections.abc import Callable
from typing import Any

from fastapi import FastAPI, Request
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, PlainTextResponse, Response

from raydec.api.access import RequireKey
from raydec.api.backend import ApiError, Backend, Call
from raydec.api.delivery import Delivery, error_response
from raydec.api.responses import Responses
from raydec.api.schemas import Body, ChatBody, CompletionBody
from raydec.core.errors import RequestError
from raydec.core.request import Limits
from raydec.core.sampling import SamplingParams
from raydec.text.tokenizer import Tokenizer

MAX_BODY_BYTES = 16 << 20
_INLINE_BYTES = 16 << 10  # a larger body is read in a thread, so that other streams keep flowing

Prompts = list[tuple[list[int], SamplingParams]]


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
    def __init__(self, backend: Backend, model: str, tokenizer: Tokenizer, limits: Limits) -> None:
        self._backend, self._model, self._tokenizer, self._limits = backend, model, tokenizer, limits
        self._card = {
            "id": model, "object": "model", "created": int(time.time()), "owned_by": "raydec",
            "max_model_len": limits.max_model_len,
        }  # fmt: skip

    async def chat(self, request: Request) -> Response:
        return await self._complete(request, self._read_chat)

    async def completions(self, request: Request) -> Response:
        return await self._complete(request, self._read_completion)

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
        if name is not None and name.rstrip("/") != self._model.rstrip("/"):
            raise ApiError(404, "model_not_found", f"model {name!r:.200} is not served here; {self._model} is", "model")

    def _check_length(self, field: str, characters: int) -> None:
        """Refuses, without tokenising it, a text that couldn't fit even in the longest tokens."""
        if characters > self._limits.max_model_len * self._tokenizer.longest_token:
            raise RequestError(field, f"is far longer than the context of {self._limits.max_model_len} tokens")

    def _read_chat(self, raw: bytes) -> tuple[Body, Prompts]:
        body = ChatBody.parse(raw)
        self._check_model(body.model)
        sampling = body.sampling()
        messages = [message.for_template(index) for index, message in enumerate(body.messages)]
        self._check_length("messages", sum(len(message["content"]) for message in messages))
        tokens = self._tokenizer.encode_chat(messages, body.chat_template_kwargs)
        return body, [(tokens, self._limits.settle(tokens, sampling, "messages"))]

    def _read_completion(self, raw: bytes) -> tuple[Body, Prompts]:
        body = CompletionBody.parse(raw)
        self._check_model(body.model)
        sampling, prompts = body.sampling(), []
        for prompt in body.prompts():
            if isinstance(prompt, str):
                self._check_length("prompt", len(prompt))
                prompt = self._tokenizer.encode(prompt) if prompt else []
            prompts.append((prompt, self._limits.settle(prompt, sampling)))
        return body, prompts

    async def _complete(self, request: Request, read: Callable[[bytes], tuple[Body, Prompts]]) -> Response:
        raw = await _read(request)
        body, prompts = read(raw) if len(raw) <= _INLINE_BYTES else await asyncio.to_thread(read, raw)
        chat = isinstance(body, ChatBody)
        call = Call(
            id=f"{'chatcmpl' if chat else 'cmpl'}-{secrets.token_hex(12)}",
            chat=chat,
            prompts=prompts,
            n=body.n or 1,
            max_depth=body.speculation.max_depth if body.speculation else None,
            drafter=body.speculation.drafter if body.speculation else None,
            priority=body.priority or 0,
            deadline_seconds=body.deadline_ms and body.deadline_ms / 1000,
            headers={name: request.headers[name] for name in ("traceparent", "tracestate") if name in request.headers},
        )
        include_usage = bool(body.stream_options and body.stream_options.include_usage)
        return Delivery(
            self._backend, call, Responses(call, self._model, self._tokenizer), bool(body.stream), include_usage
        )


def create_app(backend: Backend, model: str, tokenizer: Tokenizer, limits: Limits, key_digest: bytes | None) -> FastAPI:
    routes = _Routes(backend, model, tokenizer, limits)
    handlers: dict[Any, Any] = dict.fromkeys((RequestError, ApiError, HTTPException, Exception), _on_error)
    app = FastAPI(title="raydec", openapi_url=None, exception_handlers=handlers)
    app.post("/v1/chat/completions")(routes.chat)
    app.post("/v1/completions")(routes.completions)
    app.get("/v1/models")(routes.models)
    app.get("/v1/models/{name:path}")(routes.model)
    app.get("/health")(routes.health)
    app.get("/status")(routes.status)
    app.get("/metrics")(routes.metrics)
    if key_digest:
        app.add_middleware(RequireKey, digest=key_digest)
    return app
