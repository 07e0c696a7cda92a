"""What every wire format's routes do with a request: read the body, process the input, and start the response."""

import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, Protocol, TypeVar

from starlette.requests import Request
from starlette.responses import Response

from raydec.api.backend import ApiError, Backend
from raydec.api.body import RequestBody
from raydec.api.body_budget import BodyBudget
from raydec.api.event_id import KEY_DIGITS, Position, StreamIdentity, deployment_checksum, parse_event_id
from raydec.api.event_stream import EventStream
from raydec.api.response_builder import ResponseBuilder
from raydec.api.response_store import ResponseStore
from raydec.api.streaming import GenerationResponse
from raydec.core.routing.caller import Caller
from raydec.core.settings import ServeSettings
from raydec.inputs.processor import InputProcessor
from raydec.inputs.request import GenerationRequest, ProcessedRequest

# A body up to this size is parsed and tokenised on the event loop, which takes less time than Serve does to deliver it.
_MAX_INLINE_BODY_BYTES = 4 << 10
# Ray Serve's proxy adds x-request-id if the client sent none, and copies it to the response.
_CREDENTIAL_HEADERS = ("authorization", "proxy-authorization", "x-api-key", "cookie")

BodyT = TypeVar("BodyT", bound=RequestBody)
T = TypeVar("T")


class InputWorkers(Protocol):
    """Parses and tokenises away from the event loop, so that it keeps sending other requests' tokens."""

    async def run(self, job: Callable[[], T], num_bytes: int, caller: str) -> T:
        """Runs a job for a body of this size. The job and its result are pickled, and may refer to the processor."""


class _Prepared(NamedTuple):
    request: ProcessedRequest
    builder: ResponseBuilder
    identity: StreamIdentity
    resumed: Position | None


@dataclass(frozen=True)
class _BodyReader:
    """The part of a `Frontend` that goes to a worker with each job."""

    input_processor: InputProcessor
    model_name: str
    accepted_names: frozenset[str]
    deployment_checksum: int

    def check_model(self, name: str | None) -> None:
        if name is not None and name.rstrip("/") not in self.accepted_names:
            message = f"model {name!r:.200} is not served here; {self.model_name} is"
            raise ApiError(404, "model_not_found", message, "model")

    def parse(self, body_type: type[BodyT], raw: bytes) -> BodyT:
        body = body_type.parse(raw)
        self.check_model(body.model)
        return body

    def respond(self, body_type: type[BodyT], raw: bytes, handler: Callable[[BodyT], Response]) -> Response:
        return handler(self.parse(body_type, raw))

    def process(
        self,
        body_type: type[BodyT],
        raw: bytes,
        to_request: Callable[[BodyT], GenerationRequest],
        make_builder: Callable[[BodyT, ProcessedRequest], ResponseBuilder],
        cache_owner: str | None,
        last_event_id: str | None,
        may_compile: bool,
        stored: Mapping[str, bytes] | None = None,
    ) -> _Prepared | list[str] | None:
        """Returns None if the request needs a grammar, and `may_compile` is false.

        If it refers to stored responses, and `stored` isn't given, this returns the keys to load.
        """
        body = self.parse(body_type, raw)
        checksum = zlib.crc32(raw, zlib.crc32(body_type.__name__.encode(), self.deployment_checksum))
        identity, resumed = parse_event_id(last_event_id, checksum) if last_event_id else (None, None)
        if stored is not None:
            body = body.with_stored(stored)
        elif keys := body.stored_keys():
            return keys
        request = to_request(body)
        if request.needs_grammar and not may_compile:
            return None
        if cache_owner:  # a key's name has no NUL, so no salt can reach another key's cache
            request = replace(request, cache_salt=f"{cache_owner}\0{request.cache_salt}")
        processed = self.input_processor.process(request)
        identity = identity or StreamIdentity(processed.id[-KEY_DIGITS:], processed.created_at, checksum)
        processed = identity.applied_to(processed, is_seeded=request.sampling.seed is not None)
        return _Prepared(processed, make_builder(body, processed), identity, resumed)


def _trace_headers(http_request: Request) -> dict[str, str]:
    """Which headers carry a trace depends on OTEL_PROPAGATORS, so all are kept but those that hold secrets."""
    return {name: value for name, value in http_request.headers.items() if name not in _CREDENTIAL_HEADERS}


class Frontend:
    """Serves requests for one model. A route supplies the functions that know its wire format, which must pickle."""

    def __init__(
        self,
        backend: Backend,
        settings: ServeSettings,
        input_processor: InputProcessor,
        workers: InputWorkers,
        store: ResponseStore | None,
    ) -> None:
        self.model_name = settings.served_name
        self.model_names = settings.served_names
        self.store = store
        self.input_processor = input_processor
        self.bodies = BodyBudget(settings.body_memory_mb << 20, settings.body_timeout_seconds)
        self._backend = backend
        self._workers = workers
        self._separate_caches = settings.separate_caches
        self._sends_event_ids = settings.event_ids
        names = (settings.model, settings.served_model_name or settings.model, *self.model_names)
        accepted_names = frozenset(name.rstrip("/") for name in names)
        self._reader = _BodyReader(input_processor, self.model_name, accepted_names, deployment_checksum(settings))
        input_processor.tokenizer.warm_up()

    def check_model(self, name: str | None) -> None:
        """Raises a 404 if a request names another model. It may name none."""
        self._reader.check_model(name)

    def report_refusal(self, http_request: Request, error: ApiError) -> None:
        """Has the backend log and count a refused request. A failed GET, such as a health probe, isn't one."""
        if http_request.method != "GET":
            caller = getattr(http_request.state, "caller", None)
            self._backend.on_refusal(error, caller, _trace_headers(http_request))

    async def load_stored(self, http_request: Request, keys: list[str]) -> dict[str, bytes]:
        return await self.store.load(http_request.state.caller.name, keys) if self.store else {}

    async def generate(
        self,
        http_request: Request,
        body_type: type[BodyT],
        to_request: Callable[[BodyT], GenerationRequest],
        make_builder: Callable[[BodyT, ProcessedRequest], ResponseBuilder],
    ) -> Response:
        """Serves a route that generates text. The request starts on the backend when the response is sent."""
        caller: Caller = http_request.state.caller
        self._backend.admit(caller)
        cache_owner = caller.name if self._separate_caches else None
        last_event_id = http_request.headers.get("last-event-id")
        async with self.bodies.read(http_request, caller.name) as raw:
            process = partial(
                self._reader.process, body_type, raw, to_request, make_builder, cache_owner, last_event_id
            )
            result = process(may_compile=False) if len(raw) <= _MAX_INLINE_BODY_BYTES else None
            result = result or await self._workers.run(partial(process, may_compile=True), len(raw), caller.name)
            if isinstance(result, list):
                stored = await self.load_stored(http_request, result)
                num_bytes = len(raw) + sum(map(len, stored.values()))
                job = partial(process, may_compile=True, stored=stored)
                result = await self._workers.run(job, num_bytes, caller.name)
        assert isinstance(result, _Prepared)
        processed, builder, identity, resumed = result
        num_choices = processed.n * len(processed.prompts)
        events = EventStream(builder, num_choices, identity if self._sends_event_ids else None, resumed)
        priority = caller.allowed_priority(processed.priority)
        processed = replace(processed, headers=_trace_headers(http_request), caller=caller, priority=priority)
        return GenerationResponse(self._backend, processed, builder, events, self.store)

    async def respond(
        self, http_request: Request, body_type: type[BodyT], handler: Callable[[BodyT], Response]
    ) -> Response:
        """Serves a route that needs no engine, such as /tokenize."""
        caller: Caller = http_request.state.caller
        self._backend.admit(caller)
        async with self.bodies.read(http_request, caller.name) as raw:
            job = partial(self._reader.respond, body_type, raw, handler)
            return job() if len(raw) <= _MAX_INLINE_BODY_BYTES else await self._workers.run(job, len(raw), caller.name)
