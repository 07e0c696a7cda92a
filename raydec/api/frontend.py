"""What every wire format's routes do with a request: read the body, process the input, and start the response."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import TypeVar

from starlette.requests import Request
from starlette.responses import Response

from raydec.api.backend import ApiError, Backend
from raydec.api.body import RequestBody
from raydec.api.streaming import GenerationResponse, ResponseBuilder
from raydec.core.settings import ServeSettings
from raydec.inputs.processor import InputProcessor
from raydec.inputs.request import GenerationRequest, ProcessedRequest

MAX_BODY_BYTES = 16 << 20
# A larger body is parsed and tokenised in a thread, so that the event loop keeps sending other requests' tokens.
_MAX_INLINE_BODY_BYTES = 16 << 10
# There are many threads because most of them only wait for a grammar to compile.
_NUM_INPUT_THREADS = 64
# Ray Serve's proxy adds x-request-id if the client sent none, and copies it to the response.
_TRACE_HEADERS = ("traceparent", "tracestate", "x-request-id")

BodyT = TypeVar("BodyT", bound=RequestBody)
T = TypeVar("T")


async def read_body(http_request: Request) -> bytes:
    raw = bytearray()
    async for piece in http_request.stream():
        raw += piece
        if len(raw) > MAX_BODY_BYTES:
            raise ApiError(413, "body_too_large", f"the body is over the limit of {MAX_BODY_BYTES >> 20} MiB")
    return bytes(raw)


class Frontend:
    """Serves requests for one model. A route supplies the functions that know its wire format."""

    def __init__(self, backend: Backend, settings: ServeSettings, input_processor: InputProcessor) -> None:
        self.model_name = settings.served_name
        self.input_processor = input_processor
        self._backend = backend
        self._accepted_names = {name.rstrip("/") for name in (settings.model, settings.served_name)}
        # A pool of its own, so that slow grammars can't take the threads that the router needs.
        self._threads = ThreadPoolExecutor(_NUM_INPUT_THREADS, "input")
        input_processor.tokenizer.warm_up()

    def check_model(self, name: str | None) -> None:
        """Raises a 404 if a request names another model. It may name none."""
        if name is not None and name.rstrip("/") not in self._accepted_names:
            message = f"model {name!r:.200} is not served here; {self.model_name} is"
            raise ApiError(404, "model_not_found", message, "model")

    async def generate(
        self,
        http_request: Request,
        body_type: type[BodyT],
        to_request: Callable[[BodyT], GenerationRequest],
        make_builder: Callable[[BodyT, ProcessedRequest], ResponseBuilder],
    ) -> Response:
        """Serves a route that generates text. The request starts on the backend when the response is sent."""
        raw = await read_body(http_request)
        headers = {name: http_request.headers[name] for name in _TRACE_HEADERS if name in http_request.headers}

        def parse() -> tuple[BodyT, GenerationRequest]:
            body = self._parse(body_type, raw)
            return body, to_request(body)

        def process(body: BodyT, request: GenerationRequest) -> Response:
            processed = replace(self.input_processor.process(request), headers=headers)
            return GenerationResponse(self._backend, processed, make_builder(body, processed))

        is_large = len(raw) > _MAX_INLINE_BODY_BYTES
        body, request = await self._run(parse, in_thread=is_large)
        return await self._run(lambda: process(body, request), in_thread=is_large or request.needs_grammar)

    async def respond(
        self, http_request: Request, body_type: type[BodyT], handler: Callable[[BodyT], Response]
    ) -> Response:
        """Serves a route that needs no engine, such as /tokenize."""
        raw = await read_body(http_request)
        is_large = len(raw) > _MAX_INLINE_BODY_BYTES
        return await self._run(lambda: handler(self._parse(body_type, raw)), in_thread=is_large)

    def _parse(self, body_type: type[BodyT], raw: bytes) -> BodyT:
        body = body_type.parse(raw)
        self.check_model(body.model)
        return body

    async def _run(self, function: Callable[[], T], in_thread: bool) -> T:
        if in_thread:
            return await asyncio.wrap_future(self._threads.submit(function))
        return function()
