"""Formats a plan's report as the text and tables that `raydec plan` prints."""

from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.text import Text

from raydec.planner.estimate import VERIFY_COST_TOKENS
from raydec.planner.formatting import assumptions_table, format_value, titled_table
from raydec.planner.planned_model import describe_drafter
from raydec.planner.report import NEAR_IDEAL_FRACTION, JsonObject

_HEADINGS = {
    "batch": "Streams",
    "acceptance": "Acceptance",
    "depth": "Depth",
    "experts_touched": "Experts\nper layer",
    "step_ms": "Step\nms",
    "draft_ms": "Draft\nms",
    "acceptance_length": "Accept\nlength",
    "speedup": "Speed-\nup",
    "share_of_rule": "Fraction\nof ideal",
    "stream_tokens_per_second": "Tok/s per\nstream",
    "tokens_per_second": "Tok/s\ntotal",
    "cost_per_million_tokens": "Cost per\n1M tok",
    "rule_holds_to_depth": "Near ideal\nto depth",
}
_ALWAYS_SHOWN = ("depth", "rule_holds_to_depth")  # any other column is left out when it is all zeros or nulls


def _memory_lines(plan: JsonObject) -> Iterator[str]:
    weights = f"Weights: {format_value(plan['weights_gb_per_rank'])} GB per rank"
    if plan["drafter_gb"]:
        weights += f", plus the drafter's {format_value(plan['drafter_gb'])} GB on rank 0's device"
    yield f"{weights}."
    cache = f"KV cache: {format_value(plan['kv_bytes_per_token'] / 1e3)} KB per token on each rank"
    if plan["state_mb_per_stream"]:
        cache += f", plus {format_value(plan['state_mb_per_stream'])} MB of state per stream"
    yield f"{cache}."
    if plan["fits"]:
        yield f"It fits: {plan['max_streams']:,} streams of this context, and contexts up to {plan['max_context']:,}."
        return
    short_gb = plan["short_gb"]
    cause = f"a device is {format_value(short_gb)} GB short" if short_gb else "kv_cache_tokens is too low"
    yield f"It doesn't fit: {cause}. Streams that fit at this context: {plan['max_streams']}."


def _speed_lines(plan: JsonObject) -> Iterator[str]:
    yield (
        f"Speed: {format_value(plan['tokens_per_second'])} tokens per second at depth {plan['depth']}, "
        f"{format_value(plan['speedup'])} times the speed without speculation. The best depth is {plan['best_depth']}."
    )
    yield (
        f"Verification: each draft token adds {format_value(plan['verify_ms_per_token'])} ms to one stream's step, "
        f"on average from 1 to {VERIFY_COST_TOKENS} tokens."
    )
    yield f"First token: {format_value(plan['prefill_ms'])} ms to prefill one prompt of this context."
    if plan["price"] is not None:
        cost = format_value(plan["cost_per_million_tokens"])
        yield f"Cost: {cost} per million output tokens, at {plan['price']:g} per device-hour. Prefill is not included."


def _layout_row(plan: JsonObject, layout: JsonObject) -> list[object]:
    tp = layout["tp"]
    pp = layout["pp"]
    if not layout["fits"]:
        verdict = "doesn't fit"
    elif (tp, pp) == (plan["tp"], plan["pp"]):
        verdict = "recommended"
    else:
        verdict = "fits"
    full_load = layout["full_load"]
    per_gpu = full_load["tokens_per_second"] / (tp * pp) if full_load else None
    fleet = [layout[key] if layout["fits"] else None for key in ("replicas", "gpus")]
    capacity = [layout[key] for key in ("weights_gb_per_rank", "max_streams", "tokens_per_second")]
    return [tp, pp, *fleet, *capacity, per_gpu, verdict]


def _layouts_table(plan: JsonObject) -> Group:
    return titled_table(
        "Layouts, predicted",
        (
            "tp",
            "pp",
            "Replicas",
            "GPUs",
            "Weights, GB\nper rank",
            "Streams\nthat fit",
            "Tok/s at\nthis batch",
            "Tok/s per GPU\nwhen full",
            "",
        ),
        [_layout_row(plan, layout) for layout in plan["layouts"]],
    )


def _step_time_table(plan: JsonObject) -> Group:
    parts = plan["parts_ms"] | {"drafting": plan["draft_ms"]}
    title = f"Where a step's time goes at depth {plan['depth']}, predicted ms"
    note = "Dense, Experts and Attention are memory reads. Compute is the arithmetic that those reads don't hide."
    return titled_table(title, map(str.title, parts), [parts.values()], note)


def _sweep_table(title: str, rows: list[JsonObject], keys: list[str], note: str = "") -> Group:
    shown_keys = [key for key in keys if key in _ALWAYS_SHOWN or any(row[key] for row in rows)]
    headings = [_HEADINGS[key] for key in shown_keys]
    return titled_table(title, headings, [[row[key] for key in shown_keys] for row in rows], note)


def _sweep_tables(plan: JsonObject) -> Iterator[Group]:
    speedup_keys = ["acceptance_length", "speedup"]
    throughput_keys = ["tokens_per_second", "cost_per_million_tokens"]
    yield _sweep_table(
        "By draft depth, predicted",
        plan["by_depth"],
        ["depth", "experts_touched", "step_ms", "draft_ms", *speedup_keys, "share_of_rule", *throughput_keys],
        note="The acceptance length is a stream's tokens per step. It is the ideal speed-up, if drafts cost nothing.",
    )
    yield _sweep_table(
        "By acceptance rate, predicted",
        plan["by_acceptance"],
        ["acceptance", "depth", *speedup_keys, *throughput_keys],
    )
    yield _sweep_table(
        "By batch size, predicted",
        plan["by_batch"],
        ["batch", "depth", *speedup_keys, "stream_tokens_per_second", *throughput_keys, "rule_holds_to_depth"],
        note=f"Near ideal means a speed-up of at least {NEAR_IDEAL_FRACTION:.0%} of the acceptance length.",
    )


def _equal_tokens_table(plan: JsonObject) -> Group:
    def cell(row: JsonObject, key: str) -> str:
        wide = row["wide"][key] if row["wide"] else None
        return f"{format_value(row['deep'][key])} / {format_value(wide)}"

    keys = ("experts_touched", "step_ms", "stream_tokens_per_second", "tokens_per_second")
    return titled_table(
        "The same tokens per step, as drafts / as more streams, predicted",
        ["Tokens", *(_HEADINGS[key] for key in keys)],
        [[row["tokens"], *(cell(row, key) for key in keys)] for row in plan["same_tokens"]],
        "Drafts share their stream's KV cache and many of its experts. More streams don't, but no token is rejected.",
    )


def _break_even_cell(row: JsonObject | None) -> str:
    if row is None:
        return "-"
    acceptance = row["break_even_acceptance"]
    if acceptance is None:
        return "always"
    return "never" if acceptance >= 1 else f"{max(acceptance, 0):.2f}"


def _break_even_table(plan: JsonObject) -> Group:
    rows = {(row["context"], row["batch"]): row for row in plan["depth_against_width"]}
    contexts = sorted({context for context, _ in rows})
    batches = sorted({batch for _, batch in rows})
    return titled_table(
        "When drafts beat a larger batch, predicted",
        ["Context", *(f"Batch {batch}" for batch in batches)],
        [[context, *(_break_even_cell(rows.get((context, batch))) for batch in batches)] for context in contexts],
        "Each cell is the acceptance rate above which one draft token per stream gives more throughput than twice the "
        'streams. "always" means that twice the streams don\'t fit.',
    )


def plan_tables(plan: JsonObject) -> Iterator[RenderableType]:
    """Yields what `raydec plan` prints, in order, given the result of `plan_report`."""
    drafter = describe_drafter(plan["drafter"])
    yield Text(f"PREDICTED, not measured: {plan['model']} on {plan['gpu']}, tp {plan['tp']}, pp {plan['pp']}", "bold")
    if plan["replicas"] > 1:
        yield Text(f"{plan['streams']:,} streams need {plan['replicas']} replicas, on {plan['gpus']} GPUs. For each:")
    yield Text(f"Batch {plan['batch']}, context {plan['context']:,}, {drafter}, acceptance {plan['acceptance']:g}\n")
    yield from map(Text, _memory_lines(plan))
    if plan["fits"]:
        yield from map(Text, _speed_lines(plan))
    if plan["layouts"]:
        yield _layouts_table(plan)
    if plan["fits"]:
        yield _step_time_table(plan)
        yield from _sweep_tables(plan)
        if plan["same_tokens"]:
            yield _equal_tokens_table(plan)
        if plan["depth_against_width"]:
            yield _break_even_table(plan)
    yield assumptions_table(plan["assumptions"])
