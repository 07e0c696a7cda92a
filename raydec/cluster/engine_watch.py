"""Watches an engine's steps: for its metrics, its service rate, traced requests' timelines and recorded rounds."""

import time
from collections import Counter, defaultdict

from raydec.cluster.messages import EngineReport
from raydec.cluster.remote_drafter import RemoteDrafter
from raydec.core.gate import Round
from raydec.core.request import Update
from raydec.core.scaling import ServiceMeter
from raydec.core.settings import ServeSettings
from raydec.core.timeline import Timeline, Window
from raydec.engine.blueprint import Blueprint
from raydec.engine.engine import Engine
from raydec.telemetry.rounds import RoundRecorder

_DECISIONS = ("no_draft", "declined", "trimmed", "whole")


def _decision(offered: int, verified: int) -> str:
    if not verified:
        return "declined" if offered else "no_draft"
    return "trimmed" if verified < offered else "whole"


class EngineWatch:
    def __init__(self, blueprint: Blueprint, engine: Engine) -> None:
        self._engine, self._drafters = engine, list(blueprint.draft_models)
        self._meter = ServiceMeter(blueprint.target.footprint, engine.scheduler.max_running)
        self._totals = defaultdict(float, {f"gate_decisions_total/{decision}": 0.0 for decision in _DECISIONS})
        self._timelines: dict[str, Timeline] = {}
        folder = blueprint.settings.record_rounds if isinstance(blueprint.settings, ServeSettings) else None
        self._recorder = RoundRecorder(folder) if folder else None

    def trace(self, request_id: str) -> None:
        self._timelines[request_id] = Timeline(time.time())

    def end(self, request_id: str) -> Timeline | None:
        if self._recorder:
            self._recorder.end(request_id)
        return self._timelines.pop(request_id, None)

    def record(self, updates: list[Update]) -> None:
        if (played := self._engine.last_round) is None:
            return
        proposed = Counter({proposal.request_id: len(proposal.tokens) for proposal in played.drafted.proposals})
        decoding = {sequence.id for sequence in played.decoding}
        for update in updates:
            if update.request_id in decoding:
                decision = _decision(proposed[update.request_id], update.speculation.drafted)
                self._totals[f"gate_decisions_total/{decision}"] += 1
        self._totals["engine_steps_total"] += 1
        self._totals["engine_seconds_total/draft"] += played.draft_seconds
        self._totals["engine_seconds_total/target"] += played.step_seconds
        self._meter.observe(played, updates)
        if self._recorder:
            self._recorder.observe(played)
        if self._timelines:
            self._extend_timelines(played, updates, decoding, proposed)

    def _extend_timelines(
        self, played: Round, updates: list[Update], decoding: set[str], proposed: Counter[str]
    ) -> None:
        end = time.time()
        start = end - played.step_seconds - played.draft_seconds
        for segment in played.plan.segments:
            if segment.request_id not in decoding and (timeline := self._timelines.get(segment.request_id)):
                timeline.started = timeline.started or start
                timeline.prefill_tokens += len(segment.tokens)
        for update in updates:
            if timeline := self._timelines.get(update.request_id):
                if timeline.prefilled is None:
                    timeline.prefilled = end
                    continue
                offered, counts = proposed[update.request_id], update.speculation
                drafting = played.draft_seconds if offered else 0.0
                timeline.add(Window(start, end, 1, drafting, offered, counts.drafted, counts.accepted, counts.drafted))

    def report(self) -> EngineReport:
        scheduler, drafter, service = self._engine.scheduler, self._engine.drafter, self._meter.read()
        pool = scheduler.pool
        metrics = self._totals | {
            "num_requests_running": len(scheduler.running),
            "num_requests_waiting": len(scheduler.waiting),
            "kv_cache_usage_perc": 1 - pool.free / pool.size,
            "num_preemptions_total": scheduler.preemptions,
            "service_seconds/prompt": service.prompt_token,
            "service_seconds/output": service.output_token,
        }
        metrics |= {f"drafter_gain/{name}": gain for name, gain in self._engine.gate.gains.read().items()}
        if health := self._engine.health:
            metrics |= {f"drafter_acceptance/{name}": rate for name, rate in health.acceptance.items()}
            metrics |= {f"drafter_suspect/{name}": float(health.is_suspect(name)) for name in self._drafters}
        if isinstance(drafter, RemoteDrafter):
            metrics |= {"drafter_up": float(drafter.connected), "drafter_requests": drafter.holding}
        return EngineReport(len(scheduler.running), pool.free * pool.page_size, service, dict(metrics))
