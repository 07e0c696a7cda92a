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
from raydec.api.backend import Answer, ApiError, Call
from raydec.api.console import add_roofline
from raydec.api.intake import Intake
from raydec.cluster.board import Board, Pulse
from raydec.cluster.channel import Inbox, new_secret
from raydec.cluster.deployment import Deployment
from raydec.cluster.fleet import LOOK_SECONDS, STATES, Fleet
from raydec.cluster.messages import RouterNote, Tokens
from raydec.cluster.process_tuning import settle_memory
from raydec.cluster.replica import Attempt
from raydec.cluster.traffic import Traffic
from raydec.core.drafter_choice import check_drafter
from raydec.core.errors import RequestError
from raydec.core.request import Request
from raydec.planner.page import served_page_data
from raydec.telemetry.call_record import CallRecord
from raydec.telemetry.logs import log
from raydec.telemetry.metrics import RouterMetrics, render
from raydec.telemetry.tracing import Tracing
from raydec.text.matching import Grammars

_SILENT_LOOKS = 100


class Router:
    async def __init__(self, deployment: Deployment, replicas: DeploymentHandle[Any]) -> None:  # type: ignore[misc]
        from raydec.engine.prepare import load_tokenizer

        self._deployment, self._replicas = deployment, replicas.options(method_name="generate")
        self._name = serve.get_replica_context().replica_id.unique_id
        blueprint = deployment.blueprint
        self._tokenizer = load_tokenizer(blueprint.target.source, blueprint.chat_template)
        self._grammars = Grammars(blueprint.vocabulary, blueprint.limits)
        self._inbox: Inbox[Tokens] = Inbox(ray.util.get_node_ip_address(), new_secret(), Tokens)
        self._traffic = Traffic(deployment.settings, self._tokenizer, self._send, self._inbox.has_mail)
        self._inbox.listen(self._traffic.hear)
        self._fleet, self._board = Fleet(deployment.id), Board(deployment.id, RouterNote)
        self._peers: dict[str, RouterNote] = {}
        self._metrics, self._tracing = RouterMetrics(), Tracing("router", self._name)
        self._metrics.waiting.set_function(lambda: self._traffic.dispatcher.queued)
        self._started = False
        settle_memory()
        self._looking = asyncio.create_task(self._look())

    def __serve_build_asgi_app__(self) -> FastAPI:
        deployment = self._deployment
        intake = Intake(self._tokenizer, deployment.blueprint.limits, self._grammars)
        app = create_app(self, deployment.settings, intake, deployment.key_digest)
        return add_roofline(app, lambda: served_page_data(deployment.blueprint, deployment.settings.served_name))

    def start(self, call: Call) -> Answer:
        try:
            check_drafter(self._deployment.settings, call.drafter, "speculation.drafter")
        except RequestError as error:
            raise ApiError(400, "invalid_value", str(error), error.field) from error
        operation, model = "chat" if call.chat else "text_completion", self._deployment.settings.served_name
        record = CallRecord(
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

    def _send(self, request: Request, replica: str, trace: dict[str, str]) -> Any:
        # Serve routes and cancels a call by the HTTP request in whose context it is made, which may be another's.
        attempt = Attempt(request, self._name, self._inbox.address, trace)
        return contextvars.Context().run(self._replicas.remote, attempt, replica=replica)

    async def _look(self) -> None:
        """Follows the fleet, and posts this router's demand for the autoscaler."""
        fleet, settings, pulse, failing = self._fleet, self._deployment.settings, Pulse(_SILENT_LOOKS), False
        for beat in itertools.count():
            try:
                await fleet.look(calm=not self._traffic.dispatcher.queued)
                self._traffic.set_replicas(fleet.loads(self._name), fleet.members.keys() - fleet.silent)
                self._traffic.gains = fleet.gains() if settings.drafters else {}
                self._started = self._started or fleet.count("ready") >= max(settings.min_replicas, 1)
                metrics = self._metrics.text() if settings.routers > 1 else ""
                note = RouterNote(beat, self._traffic.dispatcher.queued, self._traffic.demand(), fleet.service, metrics)
                notes = await asyncio.to_thread(self._exchange, note)
                for name in pulse.silent({name: peer.beat for name, peer in notes.items()}):
                    await asyncio.to_thread(self._board.erase, name)
                self._peers = {name: peer for name, peer in notes.items() if name != self._name}
                self._started = self._started or (beat > 3 and not fleet.members and not settings.min_replicas)
                failing = False
            except Exception as error:  # streams go on while the controller or the head is away
                if not failing:
                    log("fleet_unreachable", "warning", router=self._name, cause=type(error).__name__)
                failing = True
            await asyncio.sleep(LOOK_SECONDS)

    def _exchange(self, note: RouterNote) -> dict[str, RouterNote]:
        self._board.post(self._name, note)
        return self._board.read() if self._deployment.settings.routers > 1 else {}

    async def __del__(self) -> None:
        self._looking.cancel()
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.to_thread(self._tracing.flush), 1.0)
