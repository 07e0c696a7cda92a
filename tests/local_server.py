"""A server without Ray: the real HTTP API and request tracker, over an engine in this process."""

import asyncio
import socket
import threading
from unittest import mock

import uvicorn
from opentelemetry.trace import NoOpTracer

from raydec.api.app import create_app
from raydec.api.keys import ApiKeys, key_digest
from raydec.api.response_store import ResponseStore
from raydec.cluster.router.request_tracker import RequestTracker
from raydec.core.settings import ServeSettings
from raydec.engine.startup.build import build_local_engine
from raydec.engine.startup.resolve import resolve_config
from raydec.inputs.processor import InputProcessor
from raydec.telemetry.metrics import RouterMetrics
from raydec.telemetry.request_telemetry import RequestTelemetry, report_refusal
from raydec.text.grammar_compiler import GrammarCompiler


class DictionaryStore(dict):
    """Stands in for Ray's key-value store."""

    def put(self, key, value):
        self[key.encode()] = value

    def list_keys(self, prefix):
        return [key for key in list(self) if key.startswith(prefix.encode())]

    def get_many(self, keys):
        return {key: self[key] for key in keys if key in self}

    def delete(self, key, by_prefix):
        for each in self.list_keys(key) if by_prefix else [key.encode()]:
            self.pop(each, None)


class LocalServer:
    """Serves from a background thread while it is entered. It is the API's backend, and plays the router's replica.

    To test failover, set `lose_after`. After that many more steps that produce tokens, the replica is replaced by one
    with another name, and the request tracker resumes every stream there.
    """

    def __init__(self, settings, tokenizer, limits, engine):
        self.model = settings.served_name
        self.api_key = settings.api_key
        self.tokenizer = tokenizer
        self.engine = engine
        self.lose_after = None
        self.watched_header = None  # if set, `lose_after` counts only the steps of the request with this x-request-id
        self.failovers = 0  # replicas lost
        self.resumed = []  # the engine requests that were sent with output to resume from
        self._watched_id = None
        self._calls = {}  # by engine request id: the future that stands for the handle call to the replica
        self._metrics = RouterMetrics()
        self._tracker = RequestTracker(settings, tokenizer, self._send, lambda: False)

        input_processor = InputProcessor(tokenizer, limits, GrammarCompiler(tokenizer.serialize_for_grammars(), limits))
        self.keys = ApiKeys(self.api_key and key_digest(self.api_key), settings.api_keys_file)
        self.store = ResponseStore(DictionaryStore(), "", settings.response_store_mb << 20, 3600)
        app = create_app(self, settings, input_processor, self, self.keys, self.store)
        self._server = uvicorn.Server(uvicorn.Config(app, log_level="warning", lifespan="off"))
        self._socket = socket.create_server(("127.0.0.1", 0))
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.url = f"http://127.0.0.1:{self._socket.getsockname()[1]}"
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve()), daemon=True)

    @classmethod
    def of(cls, model, **settings):
        """Builds a server with a real engine."""
        resolved, tokenizer = resolve_config(ServeSettings(model=model, **settings))
        return cls(resolved.settings, tokenizer, resolved.limits, build_local_engine(resolved))

    def __enter__(self):
        self._silenced_log = mock.patch("raydec.telemetry.request_telemetry.log")
        self._silenced_log.start()
        self._thread.start()
        return self

    def __exit__(self, *error):
        self._server.should_exit = True
        self._thread.join()
        self._silenced_log.stop()

    async def run(self, job, num_bytes, caller):
        """Stands in for the input processes."""
        return await asyncio.to_thread(job)

    def admit(self, caller):
        self._tracker.admit(caller)

    def on_refusal(self, error, caller, headers):
        report_refusal(self._metrics, error.code, error.param, caller and caller.name, headers)

    def start(self, request):
        if self.watched_header and request.headers.get("x-request-id") == self.watched_header:
            self._watched_id = request.id
        _, sampling = request.prompts[0]
        telemetry = RequestTelemetry(
            NoOpTracer(),
            self._metrics,
            request.id,
            request.operation,
            self.model,
            sampling,
            request.headers,
            request.caller.name,
        )
        return self._tracker.start(request, telemetry)

    def accepting(self):
        return True

    def num_replicas(self):
        return 1

    def status(self):
        return {"replicas": []}

    async def metrics(self):
        return self._metrics.text()

    def _send(self, request, replica, trace):
        if request.output:
            self.resumed.append(request)
        self.engine.add(request)
        call = asyncio.get_running_loop().create_future()
        call.add_done_callback(lambda _: self.engine.cancel(request.id))
        self._calls[request.id] = call
        self._has_work.set()
        return call

    async def _serve(self):
        self._has_work = asyncio.Event()
        async with asyncio.TaskGroup() as tasks:
            engine_loop = tasks.create_task(self._run_engine())
            await self._server.serve([self._socket])
            engine_loop.cancel()

    async def _run_engine(self):
        self._replace_replica()
        while await self._has_work.wait():
            updates = self.engine.step()
            self._tracker.on_tokens(updates)
            for update in updates:
                if update.finish_reason:
                    call = self._calls.pop(update.request_id)
                    if not call.done():
                        call.set_result(None)
            self._count_towards_loss(updates)
            await asyncio.sleep(0)
            if not self.engine.busy:
                self._has_work.clear()

    def _count_towards_loss(self, updates):
        if self.lose_after is None or not any(map(self._is_watched, updates)):
            return
        self.lose_after -= 1
        if self.lose_after == 0:
            self.lose_after = None
            self.failovers += 1
            self._replace_replica()

    def _is_watched(self, update):
        """An engine request's id starts with the id of its API request."""
        if self.watched_header is None:
            return True
        return self._watched_id is not None and update.request_id.startswith(self._watched_id)

    def _replace_replica(self):
        name = f"replica-{self.failovers}"
        self._tracker.set_replicas({name: (1 << 20, 0)}, {name})  # its free KV cache tokens, and no other load
