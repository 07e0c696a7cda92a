"""The router deployment: Serve's ingress, and the API's back end."""

import asyncio
import contextvars
import itertools
from contextlib import suppress
from typing import Any

import ray
from fastapi import FastAPI
from ray import serve
from ray.serve.handle import DeploymentHandle

from raydec.api.app import create_app
from raydec.api.backend import ApiError, OutputStream, ProcessedRequest
from raydec.api.console import add_roofline
from raydec.api.input_processor import InputProcessor
from raydec.cluster.deployment import Deployment
from raydec.cluster.process_tuning import freeze_heap
from raydec.cluster.replica.replica import Attempt
from raydec.cluster.router.replica_set import LOOK_SECONDS, STATES, ReplicaSet
from raydec.cluster.router.request_tracker import RequestTracker
from raydec.cluster.transport.channel import Receiver, new_secret
from raydec.cluster.transport.messages import RouterStatus, Tokens
from raydec.cluster.transport.status_store import HeartbeatMonitor, StatusStore
from raydec.core.errors import RequestError
from raydec.core.request import EngineRequest
from raydec.core.routing.drafter_choice import check_drafter
from raydec.planner.page import served_page_data
from raydec.telemetry.logs import log
from raydec.telemetry.metrics import RouterMetrics, render
from raydec.telemetry.request_telemetry import RequestTelemetry
from raydec.telemetry.tracing import Tracing
from raydec.text.grammar_compiler import GrammarCompiler

_SILENT_LOOKS = 100


class Router:
    async def __init__(self, deployment: Deployment, replicas: DeploymentHandle[Any]) -> None:  # type: ignore[misc]
        from raydec.engine.startup.resolve import load_tokenizer

        self._deployment, self._replicas = deployment, replicas.options(method_name="generate")
        self._name = serve.get_replica_context().replica_id.unique_id
        resolved = deployment.resolved
        self._tokenizer = load_tokenizer(resolved.target.source, resolved.chat_template)
        self._grammars = GrammarCompiler(resolved.vocabulary, resolved.limits)
        self._inbox: Receiver[Tokens] = Receiver(ray.util.get_node_ip_address(), new_secret(), Tokens)
        self._traffic = RequestTracker(deployment.settings, self._tokenizer, self._send, self._inbox.has_message)
        self._inbox.listen(self._traffic.on_tokens)
        self._fleet, self._board = ReplicaSet(deployment.id), StatusStore(deployment.id, RouterStatus)
        self._peers: dict[str, RouterStatus] = {}
        self._metrics, self._tracing = RouterMetrics(), Tracing("router", self._name)
        self._metrics.waiting.set_function(lambda: self._traffic.dispatcher.queued)
        self._started = False
        freeze_heap()
        self._looking = asyncio.create_task(self._look())

    def __serve_build_asgi_app__(self) -> FastAPI:
        deployment = self._deployment
        input_processor = InputProcessor(self._tokenizer, deployment.resolved.limits, self._grammars)
        app = create_app(self, deployment.settings, input_processor, deployment.key_digest)
        return add_roofline(app, lambda: served_page_data(deployment.resolved, deployment.settings.served_name))

    def start(self, call: ProcessedRequest) -> OutputStream:
        try:
            check_drafter(self._deployment.settings, call.drafter, "speculation.drafter")
        except RequestError as error:
            raise ApiError(400, "invalid_value", str(error), error.field) from error
        operation, model = "chat" if call.chat else "text_completion", self._deployment.settings.served_name
        record = RequestTelemetry(
            self._tracing.tracer, self._metrics, call.id, operation, model, call.prompts[0][1], call.headers
        )
        return self._traffic.start(call, record)

    def accepting(self) -> bool:
        return self._started and not self._traffic.full

    def status(self) -> dict[str, Any]:
        queued = self._traffic.dispatcher.queued + sum(peer.queued for peer in self._peers.values())
        return {"model": self._deployment.settings.served_name, "queued": queued, "replicas": self._fleet.status()}

    async def metrics(self) -> str:
        routers = {name: peer.metrics for name, peer in self._peers.items()} | {self._name: self._metrics.text()}
        return render(routers, self._fleet.metrics(), {state: self._fleet.count(state) for state in STATES})

    def _send(self, request: EngineRequest, replica: str, trace: dict[str, str]) -> Any:
        # Serve routes and cancels a call by the HTTP request in whose context it is made, which may be another's.
        attempt = Attempt(request, self._name, self._inbox.address, trace)
        return contextvars.Context().run(self._replicas.remote, attempt, replica=replica)

    async def _look(self) -> None:
        """Follows the fleet, and posts this router's demand for the autoscaler."""
        fleet, settings, pulse, failing = self._fleet, self._deployment.settings, HeartbeatMonitor(_SILENT_LOOKS), False
        for beat in itertools.count():
            try:
                await fleet.look(calm=not self._traffic.dispatcher.queued)
                self._traffic.set_replicas(fleet.loads(self._name), fleet.members.keys() - fleet.silent)
                self._traffic.speedups = fleet.speedups() if settings.drafters else {}
                self._started = self._started or fleet.count("ready") >= max(settings.min_replicas, 1)
                metrics = self._metrics.text() if settings.routers > 1 else ""
                note = RouterStatus(
                    beat, self._traffic.dispatcher.queued, self._traffic.demand(), fleet.service, metrics
                )
                notes = await asyncio.to_thread(self._exchange, note)
                for name in pulse.timed_out({name: peer.heartbeat for name, peer in notes.items()}):
                    await asyncio.to_thread(self._board.delete, name)
                self._peers = {name: peer for name, peer in notes.items() if name != self._name}
                self._started = self._started or (beat > 3 and not fleet.members and not settings.min_replicas)
                failing = False
            except Exception as error:  # streams go on while the controller or the head is away
                if not failing:
                    log("fleet_unreachable", "warning", router=self._name, cause=type(error).__name__)
                failing = True
            await asyncio.sleep(LOOK_SECONDS)

    def _exchange(self, note: RouterStatus) -> dict[str, RouterStatus]:
        self._board.publish(self._name, note)
        return self._board.read() if self._deployment.settings.routers > 1 else {}

    async def __del__(self) -> None:
        self._looking.cancel()
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.to_thread(self._tracing.flush), 1.0)
