"""The router: the Serve deployment that receives HTTP requests.

It runs the API's FastAPI app and is that app's backend. Each request goes to the `RequestTracker`, which queues it and
chooses a replica. The router starts it there with a handle call, and the tokens come back on a channel, straight from
that replica's rank 0.
"""

import asyncio
import contextvars
import itertools
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from typing import Any

import ray
from fastapi import FastAPI
from ray import serve
from ray.serve.handle import DeploymentHandle

from raydec.api.admin import Admin
from raydec.api.app import create_app
from raydec.api.backend import ApiError, RequestOutput
from raydec.api.console import add_roofline
from raydec.api.keys import ApiKeys
from raydec.cluster.deployment import Deployment
from raydec.cluster.process_tuning import freeze_heap, return_free_memory_forever
from raydec.cluster.ray_internals import LateBoundIngress
from raydec.cluster.replica.replica import Attempt
from raydec.cluster.retry import retry_storage_errors
from raydec.cluster.router.drafter_admin import DrafterAdmin
from raydec.cluster.router.input_pool import InputPool
from raydec.cluster.router.input_process import InputProcess
from raydec.cluster.router.replica_admin import ReplicaAdmin
from raydec.cluster.router.replica_set import REPLICA_STATES, ReplicaSet
from raydec.cluster.router.request_tracker import RequestTracker
from raydec.cluster.router.retirement import retire_when_stopped
from raydec.cluster.transport.channel import Receiver, new_secret
from raydec.cluster.transport.heartbeat import HeartbeatMonitor
from raydec.cluster.transport.messages import STOP_REQUEST_NAME, RequestUpdates, RouterStatus, StopRequest
from raydec.cluster.transport.response_store import open_response_store, sweep_forever
from raydec.cluster.transport.status_store import StatusStore
from raydec.core.errors import RequestError, SetupError
from raydec.core.request import EngineRequest
from raydec.core.routing.caller import Caller
from raydec.core.routing.drafter_choice import check_drafter
from raydec.core.settings import SECRET_VARIABLES
from raydec.core.version import installed_version
from raydec.engine.startup.machine import usable_cores
from raydec.engine.startup.resolved_config import ResolvedConfig
from raydec.inputs.processor import InputProcessor
from raydec.inputs.request import ProcessedRequest
from raydec.models.cache_config import PAGE_SIZE
from raydec.planner.page import served_page_data
from raydec.telemetry.logs import log
from raydec.telemetry.metrics import RouterMetrics, render
from raydec.telemetry.request_telemetry import RequestTelemetry, report_refusal
from raydec.telemetry.tracing import Tracing
from raydec.text.grammar_compiler import GrammarCompiler

_POLL_SECONDS = 0.35  # between two refreshes of the replica set, and two heartbeats of this router
_PEER_TIMEOUT_POLLS = 100  # another router's status is deleted after this many polls with no new heartbeat
_SCALED_TO_ZERO_POLLS = 3  # until this many polls have passed, an empty replica set may only mean that Serve is slow
_TRACE_FLUSH_TIMEOUT_SECONDS = 1.0  # how long shutdown waits for the last spans to be exported
_KEYS_POLL_SECONDS = 2.0
_MIN_INPUT_PROCESSES = 2
_MAX_INPUT_PROCESSES = 4


def _build_input_processor(resolved: ResolvedConfig, checks_grammars: bool) -> InputProcessor:
    from raydec.engine.startup.resolve import load_tokenizer

    tokenizer = load_tokenizer(resolved.target.source, resolved.chat_template)
    grammars = GrammarCompiler(resolved.vocabulary, resolved.limits) if checks_grammars else None
    return InputProcessor(tokenizer, resolved.limits, grammars)


class Router(LateBoundIngress):
    """One router process. Its public methods, but for `build_app`, are the API's `Backend` protocol."""

    async def __init__(  # type: ignore[misc]
        self, deployment: Deployment, replica_handle: DeploymentHandle[Any], *unused: DeploymentHandle[Any]
    ) -> None:
        """Serve deploys only what is bound to the ingress, which is the purpose of any `unused` handle."""
        resolved = deployment.resolved
        self._deployment = deployment
        self._settings = deployment.settings
        self._name = serve.get_replica_context().replica_id.unique_id
        self._generate_handle = replica_handle.options(method_name="generate")
        self._replica_handle = replica_handle
        self._replica_set = ReplicaSet(deployment)

        async def build_own_processor() -> InputProcessor:
            return _build_input_processor(resolved, checks_grammars=False)

        self._input_processor = await retry_storage_errors(build_own_processor, router=self._name)
        build = partial(_build_input_processor, resolved, checks_grammars=True)
        num_processes = min(max(usable_cores() // 2, _MIN_INPUT_PROCESSES), _MAX_INPUT_PROCESSES)
        self._input_pool = InputPool([InputProcess(self._input_processor, build) for _ in range(num_processes)])
        self._keys = ApiKeys(deployment.key_digest, self._settings.api_keys_file, deployment.admin_key_digest)

        self._token_receiver: Receiver[RequestUpdates] = Receiver(
            ray.util.get_node_ip_address(), new_secret(), RequestUpdates
        )
        tokenizer = self._input_processor.tokenizer
        self._tracker = RequestTracker(self._settings, tokenizer, self._send, self._token_receiver.has_message)
        self._tracker.streams.dispatcher.host_cache_tokens = resolved.target.cache_config.num_host_pages * PAGE_SIZE
        self._token_receiver.listen(self._tracker.on_tokens)

        self._status_store = StatusStore(deployment.id, RouterStatus)
        self._stop_store = StatusStore(deployment.id, StopRequest)
        self._responses = open_response_store(deployment)
        self._stop_request: StopRequest | None = None
        self._peers: dict[str, RouterStatus] = {}  # the other routers
        self._peer_heartbeats = HeartbeatMonitor(_PEER_TIMEOUT_POLLS)
        self._started = False  # whether start-up is over; losing replicas later doesn't reset it

        self._metrics = RouterMetrics()
        self._metrics.num_waiting.set_function(lambda: self._tracker.streams.num_queued)
        self._tracing = Tracing("router", self._name)
        freeze_heap()
        self._tasks = [asyncio.create_task(self._poll_forever()), asyncio.create_task(return_free_memory_forever())]
        self._tasks.append(
            asyncio.create_task(retire_when_stopped(self._name, self._tracker, self._settings.drain_seconds))
        )
        if self._responses:
            self._tasks.append(asyncio.create_task(sweep_forever(self._responses)))
        if self._settings.api_keys_file:
            self._tasks.append(asyncio.create_task(self._follow_keys_forever()))

    def build_app(self) -> FastAPI:
        resolved = self._deployment.resolved
        admin = None
        if self._deployment.admin_key_digest:
            replica_admin = ReplicaAdmin(self._replica_handle, self._replica_set, self._settings.hang_seconds)
            admin = Admin(DrafterAdmin(self._deployment, self._replica_set), replica_admin)
        app = create_app(
            self, self._settings, self._input_processor, self._input_pool, self._keys, self._responses, admin
        )
        return add_roofline(app, lambda: served_page_data(resolved, self._settings.served_name))

    def admit(self, caller: Caller) -> None:
        self._tracker.admit(caller)

    def on_refusal(self, error: ApiError, caller: Caller | None, headers: Mapping[str, str]) -> None:
        report_refusal(self._metrics, error.code, error.param, caller.name if caller else None, headers)

    def start(self, request: ProcessedRequest) -> RequestOutput:
        """Queues a request, and returns the stream of its output. Raises ApiError if it is refused."""
        try:
            check_drafter(self._tracker.streams.drafter_names, request.drafter, "speculation.drafter")
        except RequestError as error:
            self.on_refusal(ApiError.of(error), request.caller, request.headers)
            raise ApiError.of(error) from error
        _, sampling = request.prompts[0]
        telemetry = RequestTelemetry(
            self._tracing.tracer,
            self._metrics,
            request_id=request.id,
            operation=request.operation,
            model=self._settings.served_name,
            sampling=sampling,
            headers=request.headers,
            key_name=request.caller.name,
        )
        return self._tracker.start(request, telemetry)

    def accepting(self) -> bool:
        """Returns whether `/health` should succeed: start-up is over, it isn't stopping, and the queue has room."""
        return self._started and not self._tracker.is_stopping and not self._tracker.streams.queue_full

    def num_replicas(self) -> int:
        return self._replica_set.count("starting") + self._replica_set.count("ready")

    def status(self) -> dict[str, Any]:
        """Returns the `/status` response, which covers every router."""
        num_queued = self._tracker.streams.num_queued + sum(peer.queued for peer in self._peers.values())
        status = {
            "model": self._settings.served_name,
            "version": installed_version(),
            "queued": num_queued,
            "replicas": self._replica_set.status(),
            "drafters": self._replica_set.drafters(),
            "settings": {name: value for name, value in asdict(self._settings).items() if name not in SECRET_VARIABLES},
        }
        if self._settings.learn:
            status["learning"] = self._replica_set.learning()
        return status

    async def metrics(self) -> str:
        """Returns the `/metrics` page, which covers every router and replica."""
        router_pages = {name: peer.metrics for name, peer in self._peers.items()}
        router_pages[self._name] = self._metrics.text()
        replica_counts = {state: self._replica_set.count(state) for state in REPLICA_STATES}
        return render(router_pages, self._replica_set.metrics(), replica_counts, self._settings.served_name)

    def _send(self, request: EngineRequest, replica: str, trace_carrier: dict[str, str]) -> Any:
        """Starts a request on the named replica. Returns the handle call, which stays open until the request ends.

        `NamedReplicaRouter` reads the call's `replica` argument, and makes Serve deliver the call to that replica.
        """
        attempt = Attempt(request, self._name, self._token_receiver.address, trace_carrier)
        # Serve ties a handle call to the HTTP request in whose context it is made, and cancels the two together. A
        # queued request may be dispatched while another is being handled, so the call is made in an empty context.
        return contextvars.Context().run(self._generate_handle.remote, attempt, replica=replica)

    async def _poll_forever(self) -> None:
        """Follows the replicas and the other routers, and publishes this router's demand for the autoscaler."""
        failing = False
        for poll_index in itertools.count():
            try:
                await self._poll_replicas()
                await self._exchange_status(heartbeat=poll_index)
                scaled_to_zero = not self._replica_set.replicas and not self._settings.min_replicas
                if scaled_to_zero and poll_index > _SCALED_TO_ZERO_POLLS:
                    self._started = True
                failing = False
            except Exception as error:  # streams carry on while Serve's controller or the head node is unreachable
                if not failing:
                    log("fleet_unreachable", "warning", router=self._name, cause=type(error).__name__)
                failing = True
            await asyncio.sleep(_POLL_SECONDS)

    async def _follow_keys_forever(self) -> None:
        """A file that can't be read changes nothing, so a mistake in it locks nobody out."""
        problem = None
        while True:
            try:
                if await asyncio.to_thread(self._keys.reload) or problem:
                    log("api_keys_loaded", router=self._name, names=len(self._keys.named_callers))
                problem = None
            except SetupError as error:
                if str(error) != problem:
                    log("api_keys_unreadable", "warning", router=self._name, cause=str(error))
                problem = str(error)
            self._tracker.rate_limiter.know(self._keys.named_callers)
            await asyncio.sleep(_KEYS_POLL_SECONDS)

    async def _poll_replicas(self) -> None:
        replica_set = self._replica_set
        await replica_set.poll(queue_empty=not self._tracker.streams.num_queued)
        self._tracker.set_replicas(replica_set.loads(self._name), replica_set.alive())
        streams = self._tracker.streams
        streams.drafter_names = replica_set.drafter_names() or streams.drafter_names
        streams.drafter_speedups = replica_set.speedups() if len(streams.drafter_names) > 1 else {}
        self._started = self._started or self._has_initial_replicas() or replica_set.was_serving_before()

    def _has_initial_replicas(self) -> bool:
        """The autoscaler may give up on those that a previous deployment had beyond the minimum."""
        num_wanted = min(self._deployment.initial_replicas, max(self.num_replicas(), self._settings.min_replicas, 1))
        return self._replica_set.count("ready") >= num_wanted

    async def _exchange_status(self, heartbeat: int) -> None:
        """Publishes this router's status and reads the others', deleting any whose heartbeat has timed out."""
        has_peers = self._settings.routers > 1
        own_status = RouterStatus(
            heartbeat=heartbeat,
            queued=self._tracker.streams.num_queued,
            demand=self._tracker.demand(),
            service_rate=self._replica_set.service_rate,
            metrics=self._metrics.text() if has_peers else "",  # only other routers read it
            cold_start_seconds=self._replica_set.cold_start_seconds(),
            usage=dict(self._tracker.rate_limiter.usage) if has_peers else {},
            num_requests=len(self._tracker.open_requests),
            stop_request=self._stop_request,
        )

        def publish_and_read() -> tuple[dict[str, RouterStatus], StopRequest | None]:
            self._status_store.publish(self._name, own_status)
            stop_request = self._stop_store.read([STOP_REQUEST_NAME]).get(STOP_REQUEST_NAME)
            return self._status_store.read() if has_peers else {}, stop_request

        statuses, stop_request = await asyncio.to_thread(publish_and_read)
        for name in self._peer_heartbeats.poll({name: status.heartbeat for name, status in statuses.items()}):
            await asyncio.to_thread(self._status_store.delete, name)
        self._peers = {name: status for name, status in statuses.items() if name != self._name}
        peer_usage = {name: peer.usage for name, peer in self._peers.items()}
        self._tracker.rate_limiter.follow_peers(peer_usage, time.monotonic())
        if stop_request and stop_request != self._stop_request:
            self._stop_request = stop_request
            self._tracker.stop(stop_request.at_once)
            await self._exchange_status(heartbeat)  # `raydec serve` is waiting for the answer

    async def __del__(self) -> None:
        """Serve calls this once the router has drained."""
        for task in self._tasks:
            task.cancel()
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.to_thread(self._tracing.flush), _TRACE_FLUSH_TIMEOUT_SECONDS)
