"""The loop that rank 0 runs for as long as it lives: handle commands, step the engine, and send the tokens."""

import time
from typing import TYPE_CHECKING, NamedTuple

from raydec.cluster.deployment import Deployment
from raydec.cluster.replica.engine_stats import EngineStats
from raydec.cluster.replica.health_probe import HealthProbe
from raydec.cluster.replica.remote_drafter import RemoteDrafter
from raydec.cluster.replica.step_profiler import StepProfiler
from raydec.cluster.replica.token_sender import TokenSender
from raydec.cluster.transport.channel import Receiver, Sender
from raydec.cluster.transport.messages import Cancel, DrafterLost, EngineCommand, RequestEnded, Submit, TakeProfile
from raydec.core.request import RequestUpdate
from raydec.core.routing.pacing import replica_interval_seconds
from raydec.core.scheduling.step_plan import StepRecord
from raydec.engine.engine import Engine

if TYPE_CHECKING:
    from raydec.training.live.recorder import Recorder

_REPORT_INTERVAL_SECONDS = 0.25
_LONG_PREFILL_TOKENS = 32  # a step with more prompt tokens is slow enough that buffered tokens shouldn't wait for it


class _StepOutput(NamedTuple):
    updates: list[RequestUpdate]
    record: StepRecord | None  # None if no forward pass ran


class EngineLoop:
    """Drives one replica's engine. Commands come from the replica actor, and tokens go straight to the routers."""

    def __init__(
        self,
        deployment: Deployment,
        engine: Engine,
        commands: Receiver[EngineCommand],
        replica: Sender,
        health_probe: HealthProbe,
        recorder: "Recorder | None" = None,
    ) -> None:
        self._recorder = recorder
        self._engine = engine
        self._commands = commands
        self._replica = replica
        self._health_probe = health_probe
        self._stream_interval_ms = deployment.settings.stream_interval_ms
        self._overlap = deployment.overlaps_device
        self._remote_drafter = engine.drafter if isinstance(engine.drafter, RemoteDrafter) else None
        if self._remote_drafter:
            self._remote_drafter.on_connect = engine.set_drafters
        self._stats = EngineStats(deployment.resolved, engine)
        self._token_sender = TokenSender()
        self._deferred_output: _StepOutput | None = None
        self._reported_at = 0.0
        self._on_gpu = deployment.resolved.on_gpu
        self._profiler: StepProfiler | None = None

    def run(self) -> None:
        while True:
            self._report_if_due()
            self._handle_commands()
            if self._recorder:
                # An idle engine has just waited for a command, so the gaps between back-to-back requests don't count.
                self._recorder.signal_busy(self._has_work)
            if self._profiler:
                self._profile(self._profiler)
            elif self._has_work:
                self._step()
            if self._remote_drafter and not self._has_work:
                self._remote_drafter.poll()

    def _profile(self, profiler: StepProfiler) -> None:
        if profile := profiler.run_step(self._step) if self._has_work else profiler.on_idle():
            self._profiler = None
            self._replica.send(profile)

    @property
    def _has_work(self) -> bool:
        return self._engine.busy or self._deferred_output is not None

    def _step(self) -> None:
        """Runs one step. On a GPU, output that can wait is processed during the next step's forward pass."""
        long_step = self._engine.scheduler.next_prefill_tokens() > _LONG_PREFILL_TOKENS
        self._health_probe.busy_since = time.monotonic()
        self._engine.launch()
        if self._deferred_output:
            self._process_output(self._deferred_output)
            self._deferred_output = None
        if long_step:
            self._token_sender.flush()
        updates = self._engine.collect()
        self._health_probe.busy_since = None

        output = _StepOutput(updates, self._engine.last_step)
        if self._overlap and self._engine.busy and not any(map(self._token_sender.is_urgent, updates)):
            self._deferred_output = output
        else:
            self._process_output(output)

    def _process_output(self, output: _StepOutput) -> None:
        """Records a step and sends its tokens. Scheduling the next step depends on none of this."""
        if output.record:
            self._stats.record(output.record, output.updates)
        # A request may have been cancelled while the output was deferred.
        updates = [update for update in output.updates if update.request_id in self._token_sender]
        interval = replica_interval_seconds(self._stream_interval_ms, len(self._engine.scheduler.running))
        self._token_sender.send(updates, interval)
        for update in updates:
            if update.finish_reason:
                self._end_request(update.request_id)

    def _handle_commands(self) -> None:
        """Handles every command that has arrived. An idle engine waits for one, until its next report is due."""
        timeout = 0.0 if self._has_work else _REPORT_INTERVAL_SECONDS
        while (command := self._commands.receive(timeout)) is not None:
            self._handle_command(command)
            timeout = 0.0

    def _handle_command(self, command: EngineCommand) -> None:
        match command:
            case Submit(request=request):
                self._engine.add(request)
                self._token_sender.add_request(request.id, command.router_address)
                self._stats.start_request(request.id, command.traced)
            case Cancel(request_id=request_id) if request_id in self._token_sender:
                self._engine.cancel(request_id)
                self._end_request(request_id)
            case DrafterLost() if self._remote_drafter:
                self._remote_drafter.disconnect()
            case TakeProfile():
                self._profiler = StepProfiler(command, self._on_gpu)

    def _end_request(self, request_id: str) -> None:
        self._token_sender.remove_request(request_id)
        timeline = self._stats.end_request(request_id)
        self._replica.send(RequestEnded(request_id, timeline))

    def _report_if_due(self) -> None:
        now = time.monotonic()
        if now - self._reported_at >= _REPORT_INTERVAL_SECONDS:
            self._reported_at = now
            report = self._stats.report()
            for outcome, count in self._recorder.outcomes.items() if self._recorder else ():
                report.metrics[f"learning_requests_total/{outcome}"] = count
            self._replica.send(report)
            self._token_sender.close_idle_connections()
