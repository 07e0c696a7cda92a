"""A plan as plain values: what `--json` prints, and what the tables are drawn from."""

from typing import Any

from raydec.models.sizes import parameter_count
from raydec.planner.assumptions import FIGURES
from raydec.planner.estimate import LayoutEstimate, Load, Speed

REPORT_VERSION = 1
RULE_HOLDS = 0.8  # while the speed-up is this share of the acceptance length
_ACCEPTANCES = (0.3, 0.5, 0.7, 0.8, 0.9, 0.95)
_BATCHES = (1, 2, 4, 8, 16, 32, 64, 128, 256)
_CONTEXTS = (1024, 8192, 32768, 131072)
Values = dict[str, Any]


def _speed(layout: LayoutEstimate, load: Load, speed: Speed, price: float | None) -> Values:
    hourly = None if price is None else price * layout.settings.ranks
    return {
        "batch": load.batch,
        "acceptance": load.acceptance,
        "depth": speed.depth,
        "experts_touched": speed.experts,
        "step_ms": 1e3 * sum(speed.step),
        "draft_ms": 1e3 * speed.draft_seconds,
        "acceptance_length": speed.acceptance_length,
        "speedup": speed.speedup,
        "share_of_rule": speed.speedup / speed.acceptance_length,
        "tokens_per_second": speed.tokens_per_second,
        "stream_tokens_per_second": speed.tokens_per_second / load.batch,
        "cost_per_million_tokens": None if hourly is None else 1e6 * hourly / 3600 / speed.tokens_per_second,
    }


def _rule_depth(layout: LayoutEstimate, load: Load) -> int:
    """The deepest draft up to which the speed-up is about the acceptance length."""
    speeds = layout.by_depth(load)
    return next((s.depth - 1 for s in speeds if s.speedup < RULE_HOLDS * s.acceptance_length), speeds[-1].depth)


def _depth_against_width(layout: LayoutEstimate, load: Load) -> Values:
    """Two ways to double a step's tokens: a draft for each stream, or twice the streams."""
    deep, doubled = layout.speed(load, 1), load._replace(batch=2 * load.batch)
    wide = layout.speed(doubled, 0).tokens_per_second if layout.holds(doubled) else None
    return {
        "batch": load.batch,
        "context": load.context,
        "depth_tokens_per_second": deep.tokens_per_second,
        "width_tokens_per_second": wide,
        "break_even_acceptance": wide and wide / deep.tokens_per_second * deep.acceptance_length - 1,
    }


def _same_tokens(layout: LayoutEstimate, load: Load, times: int) -> Values:
    """A step with `times` the tokens: drafts for these streams, or more streams."""
    deep, wider = layout.speed(load, times - 1), load._replace(batch=times * load.batch)
    wide = layout.speed(wider, 0) if layout.holds(wider) else None
    return {
        "tokens": wider.batch,
        "deep": _speed(layout, load, deep, None),
        "wide": wide and _speed(layout, wider, wide, None),
    }


def _fit(layout: LayoutEstimate, load: Load) -> Values:
    rooms = layout.memory.rooms
    return {
        "tp": layout.settings.tp,
        "pp": layout.settings.pp,
        "fits": layout.holds(load),
        "weights_gb_per_rank": max(room.weights for room in rooms) / 1e9,
        "drafter_gb": max(room.drafter for room in rooms) / 1e9,
        "kv_bytes_per_token": layout.memory.kv_bytes,
        "state_mb_per_stream": max(room.stream for room in rooms) / 1e6,
        "short_gb": layout.memory.shortfall(load.batch, load.context) / 1e9,
        "max_streams": layout.streams(load.context),
        "max_context": layout.longest_context(load.context),
    }


def _summary(layout: LayoutEstimate, load: Load, price: float | None) -> Values:
    fit, full = _fit(layout, load), layout.full_load(load)
    filled = load._replace(batch=layout.running(load.context))
    return fit | {
        "tokens_per_second": layout.served(load).tokens_per_second if fit["fits"] else None,
        "full_load": full and _speed(layout, filled, full, price),
    }


def _curves(layout: LayoutEstimate, load: Load, price: float | None) -> Values:
    most = max(layout.running(load.context), load.batch)
    batches = [load._replace(batch=batch) for batch in sorted({*_BATCHES, load.batch, most}) if batch <= most]
    chances = [load._replace(acceptance=chance) for chance in sorted({*_ACCEPTANCES, load.acceptance})]
    pairs = [Load(batch, context, load.acceptance) for context in _CONTEXTS for batch in _BATCHES[:6]]
    return {
        "by_depth": [_speed(layout, load, speed, price) for speed in layout.by_depth(load)],
        "by_batch": [
            _speed(layout, each, layout.served(each), price) | {"rule_holds_to_depth": _rule_depth(layout, each)}
            for each in batches
        ],
        "by_acceptance": [_speed(layout, each, layout.served(each), price) for each in chances],
        "same_tokens": [_same_tokens(layout, load, n) for n in (2, 4, 8, 16) if n <= layout.deepest(load.batch) + 1],
        "depth_against_width": [
            _depth_against_width(layout, each)
            for each in pairs
            if layout.running(each.context) >= each.batch and layout.deepest(each.batch)
        ],
    }


def plan_report(layout: LayoutEstimate, compared: list[LayoutEstimate], load: Load, price: float | None) -> Values:
    """Where the load doesn't fit, the keys are the same, but speeds are null and the curves are empty."""
    served, fit, assumed = layout.served(load), _fit(layout, load), layout.assumed
    speed = _speed(layout, load, served, price) | {
        "best_depth": layout.best(load).depth,
        "parts_ms": {name: 1e3 * seconds for name, seconds in served.step._asdict().items()},
        "prefill_ms": 1e3 * layout.prefill_seconds(load.context),
    }
    curves = _curves(layout, load, price)
    return {
        "version": REPORT_VERSION,
        "basis": "predicted",
        "model": layout.settings.model,
        "billions_of_parameters": parameter_count(layout.subject.spec) / 1e9,
        "drafter": layout.settings.drafter,
        "gpu": assumed.name,
        "price": price,
        **fit,
        "verify_ms_per_token": 1e3 * layout.verify_seconds(load.context),
        **(speed if fit["fits"] else dict.fromkeys(speed)),
        **load._asdict(),
        **(curves if fit["fits"] else {name: [] for name in curves}),
        "layouts": [_summary(each, load, price) for each in compared],
        "assumptions": {name: getattr(assumed, name) for name in FIGURES},
    }
