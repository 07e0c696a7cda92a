"""Everything that a router reports about one HTTP request: its spans, its metrics and its log line."""

import time
from collections.abc import Mapping, Sequence

from opentelemetry import trace

from raydec.core.request import SpeculationStats
from raydec.core.routing.caller import DEFAULT_CALLER
from raydec.core.sampling import SamplingParams
from raydec.telemetry.logs import log
from raydec.telemetry.metrics import RouterMetrics
from raydec.telemetry.tracing import extract_callers, inject, record_span

_PROVIDER = "raydec"
_MAX_HEADER_ID_CHARACTERS = 128  # a longer X-Request-ID is truncated in the log


def _as_signed_64_bit(value: int) -> int:
    """A seed may be an unsigned 64-bit integer, but OTLP's integers are signed."""
    return (value + 2**63) % 2**64 - 2**63


def _header_request_id(headers: Mapping[str, str]) -> str | None:
    return headers.get("x-request-id", "")[:_MAX_HEADER_ID_CHARACTERS] or None


def report_refusal(
    metrics: RouterMetrics, error: str, param: str | None, key_name: str | None, headers: Mapping[str, str]
) -> None:
    """Counts and logs a request that was refused before it was queued. The message may quote it, so isn't logged."""
    metrics.failures.labels(error).inc()
    if key_name:
        metrics.record_usage(key_name, error)
    param = param and param[:_MAX_HEADER_ID_CHARACTERS]
    log("request_refused", "warning", x_request_id=_header_request_id(headers), key=key_name, error=error, param=param)


class RequestTelemetry:
    """Created when a request arrives, which opens its server span. The router then calls a method for each event.

    The span's attributes follow OpenTelemetry's conventions for generative AI. Times are seconds since the epoch.
    """

    def __init__(
        self,
        tracer: trace.Tracer,
        metrics: RouterMetrics,
        request_id: str,
        operation: str,
        model: str,
        sampling: SamplingParams,
        headers: Mapping[str, str],
        key_name: str = DEFAULT_CALLER.name,
    ) -> None:
        self._key_name = key_name
        self._num_preemptions = 0
        self.metrics = metrics
        self._tracer = tracer
        self._request_id = request_id
        self._header_request_id = _header_request_id(headers)
        self._model = model
        self._operation = operation
        self._replicas: dict[str, None] = {}  # that it was sent to, in order
        self._arrived_at = time.time()
        self._first_token_at: float | None = None
        self._num_failovers = 0

        attributes: dict[str, str | int | float] = {
            "gen_ai.operation.name": operation,
            "gen_ai.provider.name": _PROVIDER,
            "gen_ai.request.model": model,
            "gen_ai.request.max_tokens": sampling.max_tokens or 0,
            "gen_ai.request.temperature": float(sampling.temperature),
            "gen_ai.request.top_p": float(sampling.top_p),
            "gen_ai.request.seed": _as_signed_64_bit(sampling.seed or 0),
        }
        self._span = tracer.start_span(
            f"{operation} {model}", context=extract_callers(headers), kind=trace.SpanKind.SERVER, attributes=attributes
        )
        self._context = trace.set_span_in_context(self._span)
        # The trace context that a replica needs to add its spans. It is empty unless this request is being traced.
        self.trace_carrier = inject(self._span)
        span_context = self._span.get_span_context()
        self._trace_id = trace.format_trace_id(span_context.trace_id) if span_context.is_valid else None

    def on_dispatch(self, choice: int, replica: str, max_depth: int) -> None:
        """Records the end of a choice's wait in the router's queue. It isn't called again after a failover."""
        now = time.time()
        self._replicas[replica] = None
        self.metrics.queue_time.observe(now - self._arrived_at)
        if self.trace_carrier:
            attributes = {"queue": "router", "choice": choice, "replica": replica, "depth_cap": max_depth}
            record_span(self._tracer, "queue", self._context, self._arrived_at, now, **attributes)

    def on_first_token(self, prompt_tokens: int, cached_tokens: int, counts_prompt: bool) -> None:
        """Records a choice's first token. `counts_prompt` is true for just one of the choices that share a prompt."""
        if self._first_token_at is None:
            self._first_token_at = time.time()
            self.metrics.time_to_first_token.observe(self._first_token_at - self._arrived_at)
        if counts_prompt:
            self.metrics.prompt_tokens.inc(prompt_tokens)
        self.metrics.prefix_queries.inc(prompt_tokens)
        self.metrics.prefix_hits.inc(cached_tokens)

    def on_move(self, replica: str) -> None:
        """Records a later dispatch of a choice."""
        self._replicas[replica] = None

    def on_preemption(self) -> None:
        self._num_preemptions += 1
        self.metrics.preemptions.inc()

    def on_failover(
        self, since: float, choice: int, lost_replica: str, cause: str, num_output_tokens: int, resumed_on: str | None
    ) -> None:
        """Records a failover that has just ended.

        Its span starts at `since`, when the lost replica last sent anything. `resumed_on` is the replica whose first
        token ended it, or None if the request ended first.
        """
        self._num_failovers += 1
        self.metrics.failovers.inc()
        attributes = {
            "replica": resumed_on or "",
            "choice": choice,
            "lost_replica": lost_replica,
            "cause": cause,
            "journal_tokens": num_output_tokens,
        }
        record_span(self._tracer, "failover", self._context, since, time.time(), **attributes)

    def on_finish(
        self,
        finish_reasons: Sequence[str],
        prompt_tokens: int,
        cached_tokens: int,
        output_tokens: int,
        speculation: SpeculationStats,
        error: str | None,
    ) -> None:
        """Records the end of the request, closes its span and writes its log line.

        `finish_reasons` has an entry for each choice that finished. `error` is an API error code, or "cancelled".
        """
        now = time.time()
        labels = (self._operation, _PROVIDER, self._model)
        self.metrics.gen_ai_duration.labels(*labels, error or "").observe(now - self._arrived_at)
        if error:
            self.metrics.failures.labels(error).inc()
            self._span.set_attribute("error.type", error)
            self._span.set_status(trace.StatusCode.ERROR)
        else:
            self._observe_latencies(now, output_tokens, num_choices=len(finish_reasons))
        for reason in finish_reasons:
            self.metrics.successes.labels(reason).inc()
        self.metrics.record_usage(self._key_name, error, prompt_tokens if self._first_token_at else 0, output_tokens)

        self._span.set_attributes(
            {
                "gen_ai.response.id": self._request_id,
                "gen_ai.response.model": self._model,
                "gen_ai.response.finish_reasons": list(finish_reasons),
                "gen_ai.usage.input_tokens": prompt_tokens,
                "gen_ai.usage.output_tokens": output_tokens,
                "gen_ai.usage.cache_read.input_tokens": cached_tokens,
                "raydec.key": self._key_name,
                "raydec.acceptance_length": speculation.acceptance_length,
                **{f"raydec.{name}": count for name, count in vars(speculation).items()},
            }
        )
        self._span.end()

        level = "info" if error in (None, "cancelled") else "warning"
        log(
            "request",
            level,
            request_id=self._request_id,
            x_request_id=self._header_request_id,
            trace_id=self._trace_id,
            key=self._key_name,
            replica=",".join(self._replicas) or None,
            error=error,
            finish_reason=",".join(dict.fromkeys(finish_reasons)) or None,
            prompt_tokens=prompt_tokens,
            cached_tokens=cached_tokens,
            output_tokens=output_tokens,
            first_token_seconds=round(self._first_token_at - self._arrived_at, 3) if self._first_token_at else None,
            seconds=round(now - self._arrived_at, 3),
            acceptance_length=round(speculation.acceptance_length, 2),
            failovers=self._num_failovers or None,
            preemptions=self._num_preemptions or None,
        )

    def _observe_latencies(self, now: float, output_tokens: int, num_choices: int) -> None:
        self.metrics.latency.observe(now - self._arrived_at)
        if not self._first_token_at:
            return
        labels = (self._operation, _PROVIDER, self._model)
        self.metrics.gen_ai_first_token.labels(*labels).observe(self._first_token_at - self._arrived_at)
        if output_tokens > num_choices:
            seconds_per_token = (now - self._first_token_at) / (output_tokens / num_choices - 1)
            self.metrics.time_per_output_token.observe(seconds_per_token)
            self.metrics.gen_ai_output_token.labels(*labels).observe(seconds_per_token)
