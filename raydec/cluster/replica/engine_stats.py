"""Watches an engine's steps: for its metrics, its service rate, traced requests' timelines and recorded rounds."""

import time
from collections import Counter, defaultdict

from raydec.cluster.replica.remote_drafter import RemoteDrafter
from raydec.cluster.transport.messages import EngineReport
from raydec.core.request import RequestUpdate
from raydec.core.routing.scaling import ServiceRateMeter
from raydec.core.settings import ServeSettings
from raydec.core.speculation.gate import StepRecord
from raydec.core.timeline import DecodeWindow, Timeline
from raydec.engine.engine import Engine
from raydec.engine.startup.resolved_config import ResolvedConfig
from raydec.telemetry.rounds import RoundRecorder

_DECISIONS = ("no_draft", "declined", "trimmed", "whole")


def _decision(offered: int, verified: int) -> str:
    if not verified:
        return "declined" if offered else "no_draft"
    return "trimmed" if verified < offered else "whole"


class EngineStats:
    def __init__(self, resolved: ResolvedConfig, engine: Engine) -> None:
        self._engine, self._drafters = engine, list(resolved.draft_models)
        self._meter = ServiceRateMeter(resolved.target.cost, engine.scheduler.max_running)
        self._totals = defaultdict(float, {f"gate_decisions_total/{decision}": 0.0 for decision in _DECISIONS})
        self._timelines: dict[str, Timeline] = {}
        folder = resolved.settings.record_rounds if isinstance(resolved.settings, ServeSettings) else None
        self._recorder = RoundRecorder(folder) if folder else None

    def trace(self, request_id: str) -> None:
        self._timelines[request_id] = Timeline(time.time())

    def end(self, request_id: str) -> Timeline | None:
        if self._recorder:
            self._recorder.end(request_id)
        return self._timelines.pop(request_id, None)

    def record(self, updates: list[RequestUpdate]) -> None:
        if (step_record := self._engine.last_step) is None:
            return
        proposed = Counter(
            {proposal.request_id: len(proposal.tokens) for proposal in step_record.draft_result.proposals}
        )
        decoding = {sequence.id for sequence in step_record.decoding}
        for update in updates:
            if update.request_id in decoding:
                decision = _decision(proposed[update.request_id], update.speculation.drafted)
                self._totals[f"gate_decisions_total/{decision}"] += 1
        self._totals["engine_steps_total"] += 1
        self._totals["engine_seconds_total/draft"] += step_record.draft_seconds
        self._totals["engine_seconds_total/target"] += step_record.step_seconds
        self._meter.observe(step_record, updates)
        if self._recorder:
            self._recorder.observe(step_record)
        if self._timelines:
            self._extend_timelines(step_record, updates, decoding, proposed)

    def _extend_timelines(
        self, step_record: StepRecord, updates: list[RequestUpdate], decoding: set[str], proposed: Counter[str]
    ) -> None:
        end = time.time()
        start = end - step_record.step_seconds - step_record.draft_seconds
        for segment in step_record.plan.segments:
            if segment.request_id not in decoding and (timeline := self._timelines.get(segment.request_id)):
                timeline.started = timeline.started or start
                timeline.prefill_tokens += len(segment.tokens)
        for update in updates:
            if timeline := self._timelines.get(update.request_id):
                if timeline.prefilled is None:
                    timeline.prefilled = end
                    continue
                offered, counts = proposed[update.request_id], update.speculation
                drafting = step_record.draft_seconds if offered else 0.0
                timeline.add(
                    DecodeWindow(start, end, 1, drafting, offered, counts.drafted, counts.accepted, counts.drafted)
                )

    def report(self) -> EngineReport:
        scheduler, drafter, service = self._engine.scheduler, self._engine.drafter, self._meter.read()
        pool = scheduler.pool
        metrics = self._totals | {
            "num_requests_running": len(scheduler.running),
            "num_requests_waiting": len(scheduler.waiting),
            "kv_cache_usage_perc": 1 - pool.num_free / pool.num_pages,
            "num_preemptions_total": scheduler.preemptions,
            "service_seconds/prompt": service.prompt_token,
            "service_seconds/output": service.output_token,
        }
        metrics |= {f"drafter_gain/{name}": gain for name, gain in self._engine.gate.speedups.read().items()}
        if health := self._engine.health:
            metrics |= {f"drafter_acceptance/{name}": rate for name, rate in health.acceptance.items()}
            metrics |= {f"drafter_suspect/{name}": float(health.is_suspect(name)) for name in self._drafters}
        if isinstance(drafter, RemoteDrafter):
            metrics |= {"drafter_up": float(drafter.connected), "drafter_requests": drafter.holding}
        return EngineReport(len(scheduler.running), pool.num_free * pool.page_size, service, dict(metrics))
