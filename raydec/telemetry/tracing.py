"""OpenTelemetry tracing, configured by the standard OTEL_* variables. While it is off, no spans are created."""

import os
from collections.abc import Mapping
from functools import cache
from importlib.metadata import entry_points
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.propagators.textmap import TextMapPropagator
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from raydec.core.errors import SetupError

_PROPAGATOR = TraceContextTextMapPropagator()  # between raydec's own processes
_NANOSECONDS_PER_SECOND = 1e9


def _otlp_setting(name: str) -> str | None:
    """Reads an OTLP exporter setting. The variable for traces takes precedence over the general one."""
    return os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}")


def export_protocol() -> str | None:
    """Returns the OTLP protocol to export spans with, or None if tracing is off. Raises SetupError on a bad value."""
    _callers_propagators()
    default_exporter = "otlp" if _otlp_setting("ENDPOINT") else "none"
    exporter = os.environ.get("OTEL_TRACES_EXPORTER", "").lower() or default_exporter
    if exporter == "none" or os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true":
        return None
    if exporter != "otlp":
        raise SetupError(f"OTEL_TRACES_EXPORTER must be otlp or none, not {exporter!r}")
    protocol = _otlp_setting("PROTOCOL") or "http/protobuf"
    if protocol not in ("grpc", "http/protobuf"):
        raise SetupError(f"OTEL_EXPORTER_OTLP_PROTOCOL must be grpc or http/protobuf, not {protocol!r}")
    return protocol


def _build_exporter(protocol: str) -> Any:
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as grpc_exporter

        return grpc_exporter.OTLPSpanExporter()
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as http_exporter

    return http_exporter.OTLPSpanExporter()


def _build_provider(role: str, instance: str, protocol: str) -> Any:
    """The SDK is imported here, so that a process that doesn't trace never loads it."""
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    resource = Resource.create({"service.instance.id": f"{role}-{instance}", "raydec.role": role})
    if str(resource.attributes["service.name"]).startswith("unknown_service"):  # the user hasn't named the service
        resource = resource.merge(Resource({"service.name": f"raydec-{role}"}))
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(_build_exporter(protocol)))
    return provider


class Tracing:
    """The tracer of one router, replica or drafter, which does nothing while tracing is off.

    It has a tracer provider of its own, since Serve may already have set the process's global one.
    """

    def __init__(self, role: str, instance: str) -> None:
        self.tracer: trace.Tracer = trace.NoOpTracer()
        self._provider: Any = None
        protocol = export_protocol()
        if protocol:
            self._provider = _build_provider(role, instance, protocol)
            self.tracer = self._provider.get_tracer("raydec")

    def flush(self) -> None:
        """Exports any buffered spans. It blocks, possibly for a long time if the collector is down."""
        if self._provider:
            self._provider.force_flush()


@cache
def _callers_propagators() -> list[TextMapPropagator]:
    """Loads those that OTEL_PROPAGATORS names, from whichever installed packages provide them."""
    installed = entry_points(group="opentelemetry_propagator")
    names = [name.strip() for name in (os.environ.get("OTEL_PROPAGATORS") or "tracecontext").lower().split(",")]
    if unknown := [name for name in names if name not in (*installed.names, "none", "")]:
        known = ", ".join(sorted(installed.names))
        raise SetupError(f"OTEL_PROPAGATORS names {unknown[0]!r}, which is not installed; these are: {known}")
    return [installed[name].load()() for name in names if name in installed.names]


def extract_callers(headers: Mapping[str, str]) -> Context:
    """Returns the trace context in a client's request, for use as the parent of new spans."""
    context = Context()
    for propagator in _callers_propagators():
        context = propagator.extract(headers, context)
    return context


def extract(carrier: Mapping[str, str]) -> Context:
    """Returns the trace context that `inject` wrote."""
    return _PROPAGATOR.extract(carrier, Context())


def inject(span: trace.Span) -> dict[str, str]:
    """Returns the W3C trace headers that make another process's spans children of this one.

    They are empty unless the span is being recorded, which tells rank 0 not to keep a timeline of the request.
    """
    carrier: dict[str, str] = {}
    if span.is_recording():
        _PROPAGATOR.inject(carrier, trace.set_span_in_context(span))
    return carrier


def record_span(tracer: trace.Tracer, name: str, parent: Context, start: float, end: float, **attributes: Any) -> None:
    """Records a span that has already ended, prefixing `raydec.` to its attributes. Times are epoch seconds."""
    prefixed = {f"raydec.{key}": value for key, value in attributes.items()}
    span = tracer.start_span(name, parent, attributes=prefixed, start_time=int(start * _NANOSECONDS_PER_SECOND))
    span.end(int(max(end, start) * _NANOSECONDS_PER_SECOND))
