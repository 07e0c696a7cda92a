"""All that a router reports of one API call: its spans, its metrics and its log line."""

import time
from collections.abc import Mapping, Sequence

from opentelemetry import trace

from raydec.core.request import Speculation
from raydec.core.sampling import SamplingParams
from raydec.telemetry.logs import log
from raydec.telemetry.metrics import RouterMetrics
from raydec.telemetry.tracing import extract, inject, record_span


class RequestTelemetry:
    def __init__(
        self,
        tracer: trace.Tracer,
        metrics: RouterMetrics,
        call_id: str,
        operation: str,
        model: str,
        sampling: SamplingParams,
        headers: Mapping[str, str],
    ) -> None:
        self.metrics, self.arrived = metrics, time.time()
        self._tracer, self._call_id, self._model = tracer, call_id, model
        self._first_token: float | None = None
        self._failovers, self._http_id = 0, headers.get("x-request-id", "")[:128] or None
        attributes: dict[str, str | int | float] = {
            "gen_ai.operation.name": operation,
            "gen_ai.provider.name": "raydec",
            "gen_ai.request.model": model,
            "gen_ai.request.max_tokens": sampling.max_tokens or 0,
            "gen_ai.request.temperature": float(sampling.temperature),
            "gen_ai.request.top_p": float(sampling.top_p),
            "gen_ai.request.seed": ((sampling.seed or 0) + 2**63) % 2**64 - 2**63,  # OTLP's integers are signed
        }
        self._span = tracer.start_span(f"{operation} {model}", extract(headers), trace.SpanKind.SERVER, attributes)
        self._context = trace.set_span_in_context(self._span)
        self.carrier = inject(self._span)
        context = self._span.get_span_context()
        self._trace_id = trace.format_trace_id(context.trace_id) if context.is_valid else None

    def placed(self, choice: int, replica: str, max_depth: int) -> None:
        now = time.time()
        self.metrics.queue_time.observe(now - self.arrived)
        if self.carrier:
            details = {"queue": "router", "choice": choice, "replica": replica, "depth_cap": max_depth}
            record_span(self._tracer, "queue", self._context, self.arrived, now, **details)

    def first_token(self, prompt_tokens: int, cached_tokens: int, counts_prompt: bool) -> None:
        if self._first_token is None:
            self._first_token = time.time()
            self.metrics.first_token.observe(self._first_token - self.arrived)
        self.metrics.prompt_tokens.inc(prompt_tokens * counts_prompt)
        self.metrics.prefix_queries.inc(prompt_tokens)
        self.metrics.prefix_hits.inc(cached_tokens)

    def failover(self, since: float, choice: int, lost: str, cause: str, journal: int, resumed_on: str | None) -> None:
        """From the last word of the lost replica to the first of the next."""
        self._failovers += 1
        self.metrics.failovers.inc()
        details = {"choice": choice, "lost_replica": lost, "cause": cause, "journal_tokens": journal}
        record_span(self._tracer, "failover", self._context, since, time.time(), replica=resumed_on or "", **details)

    def finish(
        self, reasons: Sequence[str], prompt: int, cached: int, output: int, speculation: Speculation, error: str | None
    ) -> None:
        now = time.time()
        if error:
            self.metrics.failures.labels(error).inc()
            self._span.set_attribute("error.type", error)
            self._span.set_status(trace.StatusCode.ERROR)
        else:
            self.metrics.latency.observe(now - self.arrived)
            if self._first_token and output > len(reasons):
                self.metrics.token_time.observe((now - self._first_token) / (output / len(reasons) - 1))
        for reason in reasons:
            self.metrics.successes.labels(reason).inc()
        self._span.set_attributes(
            {
                "gen_ai.response.id": self._call_id,
                "gen_ai.response.model": self._model,
                "gen_ai.response.finish_reasons": list(reasons),
                "gen_ai.usage.input_tokens": prompt,
                "gen_ai.usage.output_tokens": output,
                "gen_ai.usage.cache_read.input_tokens": cached,
                "raydec.acceptance_length": speculation.acceptance_length,
                **{f"raydec.{name}": count for name, count in vars(speculation).items()},
            }
        )
        self._span.end()
        log(
            "request", "warning" if error not in (None, "cancelled") else "info",
            request_id=self._call_id, x_request_id=self._http_id, trace_id=self._trace_id, error=error,
            prompt_tokens=prompt, output_tokens=output,
            first_token_seconds=self._first_token and round(self._first_token - self.arrived, 3),
            seconds=round(now - self.arrived, 3), acceptance_length=round(speculation.acceptance_length, 2),
            failovers=self._failovers or None,
        )  # fmt: skip
