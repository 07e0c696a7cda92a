"""Collects an engine's statistics from its steps: metrics, service rate, request timelines and recorded rounds."""

import time
from collections import Counter, defaultdict
from typing import get_args

from raydec.cluster.replica.remote_drafter import RemoteDrafter
from raydec.cluster.transport.messages import EngineReport
from raydec.core.request import RequestUpdate, SpeculationStats
from raydec.core.routing.service_rate import ServiceRateMeter
from raydec.core.scheduling.step_plan import StepRecord
from raydec.core.settings import ServeSettings
from raydec.core.speculation.depth_reason import DepthReason
from raydec.core.timeline import DecodeWindow, RequestTimeline
from raydec.engine.engine import Engine
from raydec.engine.startup.resolved_config import ResolvedConfig
from raydec.telemetry.metrics import PublishedHistogram
from raydec.telemetry.rounds import RoundRecorder

_GATE_DECISIONS = ("no_draft", "declined", "trimmed", "whole")


def _gate_decision(num_proposed: int, num_verified: int) -> str:
    """Returns the `decision` label of gate_decisions_total for one request's decode step."""
    if not num_verified:
        return "declined" if num_proposed else "no_draft"
    return "trimmed" if num_verified < num_proposed else "whole"


class EngineStats:
    """Lives in rank 0. Metrics are keyed `name` or `name/label value`, which the router renders for Prometheus."""

    def __init__(self, resolved: ResolvedConfig, engine: Engine) -> None:
        self._engine = engine
        self._service_rate_meter = ServiceRateMeter(resolved.target.cost, engine.scheduler.max_running)
        self._counters = defaultdict(float, {f"gate_decisions_total/{decision}": 0.0 for decision in _GATE_DECISIONS})
        self._counters.update({f"depth_reasons_total/{reason}": 0.0 for reason in get_args(DepthReason)})
        self._timelines: dict[str, RequestTimeline] = {}  # of traced requests only
        self._speculation = SpeculationStats()
        self._inter_token_latency = PublishedHistogram("inter_token_latency_seconds")
        self._last_output_at: dict[str, float] = {}  # by request id; 0 before its first token
        folder = resolved.settings.record_rounds if isinstance(resolved.settings, ServeSettings) else None
        self._round_recorder = RoundRecorder(folder) if folder else None

    def start_request(self, request_id: str, traced: bool) -> None:
        self._last_output_at[request_id] = 0.0
        if traced:
            self._timelines[request_id] = RequestTimeline(time.time())

    def end_request(self, request_id: str) -> RequestTimeline | None:
        """Returns the request's timeline, if it was traced."""
        self._last_output_at.pop(request_id, None)
        if self._round_recorder:
            self._round_recorder.end(request_id)
        return self._timelines.pop(request_id, None)

    def record(self, step: StepRecord, updates: list[RequestUpdate]) -> None:
        num_proposed = Counter({proposal.request_id: len(proposal.tokens) for proposal in step.draft_result.proposals})
        decoding = {sequence.id for sequence in step.decoding}
        now = time.monotonic()
        for update in updates:
            if update.request_id in self._last_output_at:
                if previous := self._last_output_at[update.request_id]:
                    self._inter_token_latency.observe(now - previous)
                self._last_output_at[update.request_id] = now
            if update.request_id in decoding:
                self._speculation += update.speculation
                decision = _gate_decision(num_proposed[update.request_id], update.speculation.drafted)
                self._counters[f"gate_decisions_total/{decision}"] += 1
                self._counters[f"depth_reasons_total/{update.depth_reason}"] += 1
        self._counters["engine_steps_total"] += 1
        self._counters["engine_seconds_total/draft"] += step.draft_seconds
        self._counters["engine_seconds_total/target"] += step.step_seconds
        self._service_rate_meter.observe(step)
        if self._round_recorder:
            self._round_recorder.observe(step)
        if self._timelines:
            self._extend_timelines(step, updates, decoding, num_proposed)

    def report(self) -> EngineReport:
        scheduler = self._engine.scheduler
        pool = scheduler.pool
        service_rate = self._service_rate_meter.read()
        gauges = {
            "num_requests_running": len(scheduler.running),
            "num_requests_waiting": len(scheduler.waiting),
            "kv_cache_usage_perc": 1 - pool.num_free / pool.num_pages,
            "num_preemptions_total": scheduler.num_preemptions,
            "service_seconds/prompt": service_rate.seconds_per_prompt_token,
            "service_seconds/output": service_rate.seconds_per_output_token,
        }
        metrics = {**self._counters, **gauges, **self._drafter_metrics(), **self._inter_token_latency.metrics()}
        return EngineReport(
            len(scheduler.running), pool.num_free * pool.page_size, service_rate, metrics, self._speculation
        )

    def _drafter_metrics(self) -> dict[str, float]:
        metrics = {f"drafter_gain/{name}": speedup for name, speedup in self._engine.gate.speedups.read().items()}
        if health := self._engine.health:
            metrics |= {f"drafter_acceptance/{name}": rate for name, rate in health.acceptance.items()}
            with_models = [name for name, drafter in self._engine.loaded_drafters.items() if drafter.cost]
            metrics |= {f"drafter_suspect/{name}": float(health.is_suspect(name)) for name in with_models}
        drafter = self._engine.drafter
        if isinstance(drafter, RemoteDrafter):
            metrics |= {"drafter_up": float(drafter.connected), "drafter_requests": drafter.num_requests}
        return metrics

    def _extend_timelines(
        self, step: StepRecord, updates: list[RequestUpdate], decoding: set[str], num_proposed: Counter[str]
    ) -> None:
        end = time.time()
        start = end - step.step_seconds - step.draft_seconds
        for segment in step.plan.segments:
            timeline = self._timelines.get(segment.request_id)
            if timeline and segment.request_id not in decoding:
                timeline.first_scheduled_time = timeline.first_scheduled_time or start
                timeline.prefill_tokens += len(segment.tokens)
        for update in updates:
            timeline = self._timelines.get(update.request_id)
            if timeline is None:
                continue
            if timeline.first_token_time is None:  # this is its first token
                timeline.first_token_time = end
                continue
            proposed = num_proposed[update.request_id]
            window = DecodeWindow(
                start=start,
                end=end,
                draft_seconds=step.draft_seconds if proposed else 0.0,
                proposed=proposed,
                drafted=update.speculation.drafted,
                accepted=update.speculation.accepted,
                max_depth=update.speculation.drafted,
                depth_reasons={update.depth_reason: 1} if update.depth_reason else {},
            )
            timeline.add(window)
