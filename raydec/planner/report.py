"""Builds a plan's report: the JSON that `raydec plan --json` prints, and that its tables are drawn from.

The keys are public. In them, "rule" is the rule of thumb that the speed-up equals the acceptance length, which
would be exact if drafts cost nothing. "Depth" adds draft tokens to a step, and "width" adds streams.
"""

from typing import Any

from raydec.models.sizes import parameter_count
from raydec.planner.estimate import LayoutEstimate, SpeedEstimate, SteadyLoad

JsonObject = dict[str, Any]

REPORT_VERSION = 1
NEAR_IDEAL_FRACTION = 0.8  # a speed-up counts as near ideal while it is at least this much of the acceptance length

# The values that the report's sweeps cover.
_ACCEPTANCES = (0.3, 0.5, 0.7, 0.8, 0.9, 0.95)
_BATCHES = (1, 2, 4, 8, 16, 32, 64, 128, 256)
_TOKEN_MULTIPLES = (2, 4, 8, 16)
_BREAK_EVEN_BATCHES = (1, 2, 4, 8, 16, 32)
_BREAK_EVEN_CONTEXTS = (1024, 8192, 32768, 131072)


def _speed_fields(layout: LayoutEstimate, load: SteadyLoad, speed: SpeedEstimate, price: float | None) -> JsonObject:
    """`price` is per device-hour."""
    cost_per_million_tokens = None
    if price is not None:
        replica_price = price * layout.settings.num_ranks
        cost_per_million_tokens = 1e6 * replica_price / 3600 / speed.tokens_per_second
    return {
        "batch": load.batch,
        "acceptance": load.acceptance,
        "depth": speed.depth,
        "experts_touched": speed.active_experts,
        "step_ms": 1e3 * speed.step_time.total,
        "draft_ms": 1e3 * speed.draft_seconds,
        "acceptance_length": speed.acceptance_length,
        "speedup": speed.speedup,
        "share_of_rule": speed.speedup / speed.acceptance_length,
        "tokens_per_second": speed.tokens_per_second,
        "stream_tokens_per_second": speed.tokens_per_second / load.batch,
        "cost_per_million_tokens": cost_per_million_tokens,
    }


def _memory_fields(layout: LayoutEstimate, load: SteadyLoad) -> JsonObject:
    devices = layout.memory.devices
    return {
        "tp": layout.settings.tp,
        "pp": layout.settings.pp,
        "fits": layout.fits(load),
        "weights_gb_per_rank": max(device.target_weight_bytes for device in devices) / 1e9,
        "drafter_gb": max(device.drafter_weight_bytes for device in devices) / 1e9,
        "kv_bytes_per_token": layout.memory.target_kv_bytes_per_token,
        "state_mb_per_stream": max(device.bytes_per_stream for device in devices) / 1e6,
        "short_gb": layout.memory.missing_bytes(load.batch, load.context) / 1e9,
        "max_streams": layout.max_streams(load.context),
        "max_context": layout.max_context(load.context),
    }


def _fleet_fields(layout: LayoutEstimate, load: SteadyLoad, is_fleet_load: bool) -> tuple[JsonObject, SteadyLoad]:
    """Also returns the load of one replica."""
    num_replicas, replica_load = layout.split(load) if is_fleet_load else (1, load)
    fields = {"streams": load.batch, "replicas": num_replicas, "gpus": num_replicas * layout.settings.num_ranks}
    return fields, replica_load


def _layout_summary(layout: LayoutEstimate, load: SteadyLoad, price: float | None, is_fleet_load: bool) -> JsonObject:
    fleet_fields, load = _fleet_fields(layout, load, is_fleet_load)
    full_load = load._replace(batch=layout.max_running(load.context))
    full_speed = layout.full_load_speed(load)
    return (
        _memory_fields(layout, load)
        | fleet_fields
        | {
            "tokens_per_second": layout.served_speed(load).tokens_per_second if layout.fits(load) else None,
            "full_load": _speed_fields(layout, full_load, full_speed, price) if full_speed else None,
        }
    )


def _max_near_ideal_depth(layout: LayoutEstimate, load: SteadyLoad) -> int:
    """Returns the depth up to which the speed-up stays close to the acceptance length."""
    speeds = layout.speeds_by_depth(load)
    for speed in speeds:
        if speed.speedup < NEAR_IDEAL_FRACTION * speed.acceptance_length:
            return speed.depth - 1
    return speeds[-1].depth


def _by_batch(layout: LayoutEstimate, load: SteadyLoad, price: float | None) -> list[JsonObject]:
    max_batch = max(layout.max_running(load.context), load.batch)
    loads = [load._replace(batch=batch) for batch in sorted({*_BATCHES, load.batch, max_batch}) if batch <= max_batch]
    return [
        _speed_fields(layout, each, layout.served_speed(each), price)
        | {"rule_holds_to_depth": _max_near_ideal_depth(layout, each)}
        for each in loads
    ]


def _by_acceptance(layout: LayoutEstimate, load: SteadyLoad, price: float | None) -> list[JsonObject]:
    loads = [load._replace(acceptance=acceptance) for acceptance in sorted({*_ACCEPTANCES, load.acceptance})]
    return [_speed_fields(layout, each, layout.served_speed(each), price) for each in loads]


def _equal_token_steps(layout: LayoutEstimate, load: SteadyLoad, multiple: int) -> JsonObject:
    """Compares two steps with `multiple` times the load's tokens: one adds drafts, and the other adds streams."""
    wide_load = load._replace(batch=multiple * load.batch)
    wide = None
    if layout.fits(wide_load):
        wide = _speed_fields(layout, wide_load, layout.speed(wide_load, depth=0), price=None)
    deep = _speed_fields(layout, load, layout.speed(load, depth=multiple - 1), price=None)
    return {"tokens": wide_load.batch, "deep": deep, "wide": wide}


def _break_even(layout: LayoutEstimate, load: SteadyLoad) -> JsonObject:
    """Finds the acceptance at which one draft token per stream gives the same throughput as twice the streams."""
    deep = layout.speed(load, depth=1)
    wide_load = load._replace(batch=2 * load.batch)
    wide_tokens_per_second = None
    break_even_acceptance = None
    if layout.fits(wide_load):
        wide_tokens_per_second = layout.speed(wide_load, depth=0).tokens_per_second
        break_even_acceptance = wide_tokens_per_second / deep.tokens_per_second * deep.acceptance_length - 1
    return {
        "batch": load.batch,
        "context": load.context,
        "depth_tokens_per_second": deep.tokens_per_second,
        "width_tokens_per_second": wide_tokens_per_second,
        "break_even_acceptance": break_even_acceptance,
    }


def _sweeps(layout: LayoutEstimate, load: SteadyLoad, price: float | None) -> JsonObject:
    multiples = [multiple for multiple in _TOKEN_MULTIPLES if multiple <= layout.max_depth(load.batch) + 1]
    break_even_loads = [
        SteadyLoad(batch, context, load.acceptance)
        for context in _BREAK_EVEN_CONTEXTS
        for batch in _BREAK_EVEN_BATCHES
        if layout.max_running(context) >= batch and layout.max_depth(batch)
    ]
    return {
        "by_depth": [_speed_fields(layout, load, speed, price) for speed in layout.speeds_by_depth(load)],
        "by_batch": _by_batch(layout, load, price),
        "by_acceptance": _by_acceptance(layout, load, price),
        "same_tokens": [_equal_token_steps(layout, load, multiple) for multiple in multiples],
        "depth_against_width": [_break_even(layout, each) for each in break_even_loads],
    }


def plan_report(
    layout: LayoutEstimate,
    candidates: list[LayoutEstimate],
    load: SteadyLoad,
    price: float | None,
    is_fleet_load: bool = False,
) -> JsonObject:
    """Reports on the chosen `layout`, and summarises the `candidates` that it was chosen from.

    If the load doesn't fit, the report has the same keys, but its speeds are null and its sweeps are empty.
    A fleet's load is split among replicas, and every figure is then one replica's.
    """
    layouts = [_layout_summary(candidate, load, price, is_fleet_load) for candidate in candidates]
    fleet_fields, load = _fleet_fields(layout, load, is_fleet_load)
    speed = layout.served_speed(load)
    speed_fields = _speed_fields(layout, load, speed, price) | {
        "best_depth": layout.best_speed(load).depth,
        "parts_ms": {name: 1e3 * seconds for name, seconds in speed.step_time._asdict().items()},
        "prefill_ms": 1e3 * layout.prefill_seconds(load.context),
    }
    sweeps = _sweeps(layout, load, price)
    if not layout.fits(load):
        speed_fields = dict.fromkeys(speed_fields)
        sweeps = {name: [] for name in sweeps}
    return {
        "version": REPORT_VERSION,
        "basis": "predicted",
        "model": layout.settings.model,
        "billions_of_parameters": parameter_count(layout.model.spec) / 1e9,
        "drafter": layout.settings.drafter,
        "gpu": layout.assumptions.name,
        "price": price,
        **_memory_fields(layout, load),
        "verify_ms_per_token": 1e3 * layout.verify_seconds_per_token(load.context),
        **speed_fields,
        **load._asdict(),
        **sweeps,
        **fleet_fields,
        "layouts": layouts,
        "assumptions": layout.assumptions.numbers(),
    }
