"""Draws a replica's and its drafter's spans from a request's timeline."""

from opentelemetry.context import Context
from opentelemetry.trace import Tracer

from raydec.core.timeline import Timeline
from raydec.telemetry.tracing import record_span


def record_timeline(replica: Tracer, drafter: Tracer, parent: Context, timeline: Timeline, now: float) -> None:
    """A window's drafting and verifying alternate, so its two spans show their totals, end to end."""
    record_span(replica, "queue", parent, timeline.arrived, timeline.started or now, queue="replica")
    if timeline.started:
        record_span(
            replica, "prefill", parent, timeline.started, timeline.prefilled or now, tokens=timeline.prefill_tokens
        )
    for window in timeline.windows:
        drafted_by = window.start + window.draft_seconds
        if window.draft_seconds:
            record_span(
                drafter, "draft", parent, window.start, drafted_by, steps=window.steps, proposed=window.proposed
            )
        record_span(
            replica, "verify", parent, drafted_by, window.end,
            steps=window.steps, drafted=window.drafted, accepted=window.accepted, max_depth=window.max_depth,
            mean_depth=window.drafted / window.steps, acceptance_length=1 + window.accepted / window.steps,
        )  # fmt: skip
