"""OpenTelemetry, set by the standard OTEL_* variables. Without an endpoint, spans are never made."""

import os
from collections.abc import Mapping
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from raydec.core.errors import SetupError

_PROPAGATOR = TraceContextTextMapPropagator()


def _otlp_setting(name: str) -> str | None:
    return os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}")


def export_protocol() -> str | None:
    """None where tracing is off."""
    exporter = os.environ.get("OTEL_TRACES_EXPORTER", "").lower() or ("otlp" if _otlp_setting("ENDPOINT") else "none")
    if exporter == "none" or os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true":
        return None
    if exporter != "otlp":
        raise SetupError(f"OTEL_TRACES_EXPORTER must be otlp or none, not {exporter!r}")
    protocol = _otlp_setting("PROTOCOL") or "http/protobuf"
    if protocol not in ("grpc", "http/protobuf"):
        raise SetupError(f"OTEL_EXPORTER_OTLP_PROTOCOL must be grpc or http/protobuf, not {protocol!r}")
    return protocol


def _exporter(protocol: str) -> Any:
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        return over_grpc.OTLPSpanExporter()
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

    return over_http.OTLPSpanExporter()


class Tracing:
    """A provider of its own, since Serve may already have set the process's global one."""

    def __init__(self, role: str, instance: str) -> None:
        self.tracer: trace.Tracer = trace.NoOpTracer()
        self._provider: Any = None
        if protocol := export_protocol():
            from opentelemetry.sdk.resources import Resource
            from opentelemetry.sdk.trace import TracerProvider
            from opentelemetry.sdk.trace.export import BatchSpanProcessor

            resource = Resource.create({"service.instance.id": f"{role}-{instance}", "raydec.role": role})
            if str(resource.attributes["service.name"]).startswith("unknown_service"):
                resource = resource.merge(Resource({"service.name": f"raydec-{role}"}))
            self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
            self._provider.add_span_processor(BatchSpanProcessor(_exporter(protocol)))
            self.tracer = self._provider.get_tracer("raydec")

    def flush(self) -> None:
        if self._provider:
            self._provider.force_flush()


def extract(headers: Mapping[str, str]) -> Context:
    return _PROPAGATOR.extract(headers, Context())


def inject(span: trace.Span) -> dict[str, str]:
    """Empty unless the span is being recorded, so that nobody downstream keeps a timeline for nothing."""
    carrier: dict[str, str] = {}
    if span.is_recording():
        _PROPAGATOR.inject(carrier, trace.set_span_in_context(span))
    return carrier


def record_span(tracer: trace.Tracer, name: str, parent: Context, start: float, end: float, **attributes: Any) -> None:
    """A span that is already over. Times are seconds since the epoch."""
    named = {f"raydec.{key}": value for key, value in attributes.items()}
    tracer.start_span(name, parent, attributes=named, start_time=int(start * 1e9)).end(int(max(end, start) * 1e9))
