"""The real API and the router's journal over an engine in this process, without Ray."""

import asyncio
import socket
import threading
from unittest import mock

import uvicorn
from opentelemetry.trace import NoOpTracer

from raydec.api.access import key_digest
from raydec.api.app import create_app
from raydec.api.input_processor import InputProcessor
from raydec.cluster.router.request_tracker import RequestTracker
from raydec.core.settings import ServeSettings
from raydec.engine.startup.build import build_local_engine
from raydec.engine.startup.resolve import resolve_config
from raydec.telemetry.metrics import RouterMetrics
from raydec.telemetry.request_telemetry import RequestTelemetry
from raydec.text.grammar_compiler import GrammarCompiler


class LocalServer:
    def __init__(self, settings, tokenizer, limits, engine):
        self.model, self.api_key, self.tokenizer, self.engine = (
            settings.served_name,
            settings.api_key,
            tokenizer,
            engine,
        )
        self.lose_after = None  # steps until the replica is lost
        self.failovers = 0
        self._calls, self._metrics = {}, RouterMetrics()
        self._traffic = RequestTracker(settings, tokenizer, self._send, lambda: False)
        input_processor = InputProcessor(tokenizer, limits, GrammarCompiler(tokenizer.packed(), limits))
        app = create_app(self, settings, input_processor, self.api_key and key_digest(self.api_key))
        self._server = uvicorn.Server(uvicorn.Config(app, log_level="warning", lifespan="off"))
        self._socket = socket.create_server(("127.0.0.1", 0))
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.url = f"http://127.0.0.1:{self._socket.getsockname()[1]}"
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve()), daemon=True)

    @classmethod
    def of(cls, model, **settings):
        resolved, tokenizer = resolve_config(ServeSettings(model=model, **settings))
        return cls(resolved.settings, tokenizer, resolved.limits, build_local_engine(resolved))

    def __enter__(self):
        self._quiet = mock.patch("raydec.telemetry.request_telemetry.log")
        self._quiet.start()
        self._thread.start()
        return self

    def __exit__(self, *error):
        self._server.should_exit = True
        self._thread.join()
        self._quiet.stop()

    def start(self, call):
        record = RequestTelemetry(
            NoOpTracer(), self._metrics, call.id, "chat", self.model, call.prompts[0][1], call.headers
        )
        return self._traffic.start(call, record)

    def accepting(self):
        return True

    def status(self):
        return {"replicas": []}

    async def metrics(self):
        return self._metrics.text()

    def _send(self, request, replica, trace):
        self.engine.add(request)
        call = self._calls[request.id] = asyncio.get_running_loop().create_future()
        call.add_done_callback(lambda _: self.engine.cancel(request.id))
        self._woken.set()
        return call

    async def _serve(self):
        self._woken = asyncio.Event()
        async with asyncio.TaskGroup() as tasks:
            stepping = tasks.create_task(self._step())
            await self._server.serve([self._socket])
            stepping.cancel()

    def _replace_replica(self):
        name = f"replica-{self.failovers}"
        self._traffic.set_replicas({name: (1 << 20, 0)}, {name})

    async def _step(self):
        self._replace_replica()
        while await self._woken.wait():
            self._traffic.on_tokens(updates := self.engine.step())
            for update in updates:
                if update.finish_reason and not (call := self._calls.pop(update.request_id)).done():
                    call.set_result(None)
            if updates and self.lose_after is not None:
                self.lose_after -= 1
                if not self.lose_after:
                    self.lose_after, self.failovers = None, self.failovers + 1
                    self._replace_replica()
            await asyncio.sleep(0)
            if not self.engine.busy:
                self._woken.clear()
