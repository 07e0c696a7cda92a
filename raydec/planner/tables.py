"""Prints a plan for a person."""

from collections.abc import Iterable, Iterator

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from raydec.planner.assumptions import FIGURES
from raydec.planner.planned_model import describe_drafter
from raydec.planner.report import RULE_HOLDS, Values

_HEADINGS = {
    "batch": "Streams",
    "acceptance": "Acceptance",
    "depth": "Depth",
    "experts_touched": "Experts\na layer",
    "step_ms": "Step\nms",
    "draft_ms": "Draft\nms",
    "acceptance_length": "Accept\nlength",
    "speedup": "Speed-\nup",
    "share_of_rule": "Share of\nthe rule",
    "stream_tokens_per_second": "Tok/s\nstream",
    "tokens_per_second": "Tok/s\ntotal",
    "cost_per_million_tokens": "Cost of\n1M tok",
    "rule_holds_to_depth": "Rule holds\nto depth",
}


def shown(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:#.3g}" if abs(value) >= 0.001 else "0"
    return "-" if value is None else f"{value:,}" if isinstance(value, int) else str(value)


def section(title: str, headings: Iterable[str], rows: Iterable[Iterable[object]], note: str = "") -> Group:
    table = Table(box=None, pad_edge=False, header_style="dim")
    for heading in headings:
        table.add_column(heading, justify="right", overflow="fold")
    for row in rows:
        table.add_row(*(Text(shown(cell)) for cell in row))
    return Group(Text(f"\n{title}", "bold"), table, *([Text(note, "dim")] if note else []))


def _curve(title: str, rows: list[Values], *keys: str, note: str = "") -> Group:
    kept = [key for key in keys if key == "depth" or key.startswith("rule") or any(row[key] for row in rows)]
    return section(title, map(_HEADINGS.__getitem__, kept), ([row[key] for key in kept] for row in rows), note)


def _layouts(plan: Values) -> Group:
    def row(layout: Values) -> list[object]:
        full, gpus = layout["full_load"] or {}, layout["tp"] * layout["pp"]
        chosen = layout["fits"] and (layout["tp"], layout["pp"]) == (plan["tp"], plan["pp"])
        return [
            *(layout[key] for key in ("tp", "pp", "weights_gb_per_rank", "max_streams", "tokens_per_second")),
            full["tokens_per_second"] / gpus if full else None,
            "recommended" if chosen else "fits" if layout["fits"] else "doesn't fit",
        ]

    headings = ("tp", "pp", "GB a\nrank", "Streams\nthat fit", "Tok/s at\nthis batch", "Tok/s a GPU\nwhen full", "")
    return section("Layouts, predicted", headings, map(row, plan["layouts"]))


def _headline(plan: Values) -> Iterator[str]:
    yield (
        f"Weights: {shown(plan['weights_gb_per_rank'])} GB a rank"
        + (f", and the drafter's {shown(plan['drafter_gb'])} GB beside rank 0." if plan["drafter_gb"] else ".")
    )
    yield (
        f"Cache: {shown(plan['kv_bytes_per_token'] / 1e3)} KB a token on a rank"
        + (f", and {shown(plan['state_mb_per_stream'])} MB of state a stream." if plan["state_mb_per_stream"] else ".")
    )
    if not plan["fits"]:
        cause = f"a device is {shown(plan['short_gb'])} GB short" if plan["short_gb"] else "kv_cache_tokens is too low"
        yield f"It doesn't fit: {cause}. Streams that fit at this context: {plan['max_streams']}."
        return
    yield f"It fits: {plan['max_streams']:,} streams of this context, and contexts of up to {plan['max_context']:,}."
    yield (
        f"Speed: {shown(plan['tokens_per_second'])} tokens a second at depth {plan['depth']}, "
        f"{shown(plan['speedup'])} times undrafted. The best depth is {plan['best_depth']}."
    )
    yield f"Verify tax: {shown(plan['verify_ms_per_token'])} ms for each extra token from 1 to 8 in a stream."
    yield f"First token: {shown(plan['prefill_ms'])} ms to read one prompt of this context."
    if plan["price"] is not None:
        cost = shown(plan["cost_per_million_tokens"])
        yield f"Cost: {cost} for a million output tokens, at {plan['price']:g} a device-hour. Prompts are extra."


def _same_tokens(plan: Values) -> Group:
    keys = ("experts_touched", "step_ms", "stream_tokens_per_second", "tokens_per_second")
    return section(
        "The same tokens a step, deep or wide, predicted",
        ["Tokens", *("Deep / wide:\n" * (key == keys[0]) + _HEADINGS[key] for key in keys)],
        (
            [row["tokens"], *(f"{shown(row['deep'][key])} / {shown(row['wide'] and row['wide'][key])}" for key in keys)]
            for row in plan["same_tokens"]
        ),
        "Drafts share their stream's cache and many of its experts. More streams don't, but waste no token.",
    )


def _depth_against_width(plan: Values) -> Group:
    def cell(row: Values | None) -> str:
        if row is None or (least := row["break_even_acceptance"]) is None:
            return "-" if row is None else "always"
        return "never" if least >= 1 else f"{max(least, 0):.2f}"

    rows = {(row["context"], row["batch"]): row for row in plan["depth_against_width"]}
    contexts, batches = (sorted({key[axis] for key in rows}) for axis in (0, 1))
    return section(
        "Where depth beats width, predicted",
        ["Context", *(f"{batch} str." for batch in batches)],
        ([context, *(cell(rows.get((context, batch))) for batch in batches)] for context in contexts),
        "The acceptance above which a draft for each stream yields more in total than twice the streams. "
        "always: twice the streams don't fit.",
    )


def assumption_table(assumptions: Values) -> Group:
    table = Table(box=None, pad_edge=False, show_header=False)
    for name, value in assumptions.items():
        table.add_row(name, f"{value:g}", Text(FIGURES[name].metadata["help"], "dim"))
    return Group(Text("\nAssumptions: change one with --assume NAME=VALUE", "bold"), table)


def plan_tables(plan: Values) -> Iterator[RenderableType]:
    drafter = describe_drafter(plan["drafter"])
    yield Text(f"PREDICTED, not measured: {plan['model']} on {plan['gpu']}, tp {plan['tp']}, pp {plan['pp']}", "bold")
    yield Text(f"Batch {plan['batch']}, context {plan['context']:,}, {drafter}, acceptance {plan['acceptance']:g}\n")
    yield from map(Text, _headline(plan))
    if plan["layouts"]:
        yield _layouts(plan)
    if plan["fits"]:
        parts = plan["parts_ms"] | {"drafting": plan["draft_ms"]}
        yield section(f"A round at depth {plan['depth']}, predicted ms", map(str.title, parts), [parts.values()])
        speeds = ("acceptance_length", "speedup", "tokens_per_second", "cost_per_million_tokens")
        yield _curve(
            "By depth, predicted",
            plan["by_depth"],
            "depth",
            "experts_touched",
            "step_ms",
            "draft_ms",
            *speeds[:2],
            "share_of_rule",
            *speeds[2:],
            note="The simple rule is that the speed-up equals the acceptance length, as if drafts were free.",
        )
        yield _curve("By acceptance, predicted", plan["by_acceptance"], "acceptance", "depth", *speeds)
        yield _curve(
            "By batch, predicted",
            plan["by_batch"],
            *("batch", "depth", *speeds[:2], "stream_tokens_per_second", *speeds[2:], "rule_holds_to_depth"),
            note=f"The rule holds while the speed-up is at least {RULE_HOLDS:.0%} of the acceptance length.",
        )
        if plan["same_tokens"]:
            yield _same_tokens(plan)
        if plan["depth_against_width"]:
            yield _depth_against_width(plan)
    yield assumption_table(plan["assumptions"])
