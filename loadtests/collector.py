"""A small OpenTelemetry collector for tests. It takes OTLP over HTTP and gRPC on loopback, and keeps every span."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Self

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc


@dataclass(frozen=True)
class Span:
    """A span that was received. Its ids are in hexadecimal."""

    name: str
    trace_id: str
    id: str
    parent_id: str
    attributes: dict[str, Any]
    resource: dict[str, Any]  # the attributes of the process that sent it


def _decode_value(value: Any) -> Any:
    kind = value.WhichOneof("value")
    if kind == "array_value":
        return [_decode_value(item) for item in value.array_value.values]
    return getattr(value, kind)


def _decode_attributes(attributes: Any) -> dict[str, Any]:
    return {pair.key: _decode_value(pair.value) for pair in attributes}


class Collector:
    """A context manager that listens for the duration of its block. Give a server `environment()` to export here."""

    def __enter__(self) -> Self:
        self.spans: list[Span] = []
        self._ports = {"http/protobuf": self._start_http(), "grpc": self._start_grpc()}
        return self

    def __exit__(self, *_: object) -> None:
        self._http.shutdown()
        self._http.server_close()
        self._grpc.stop(0)

    def _start_http(self) -> int:
        collector = self

        class ExportHandler(BaseHTTPRequestHandler):
            def do_POST(self) -> None:
                body = self.rfile.read(int(self.headers["content-length"]))
                collector.Export(trace_service_pb2.ExportTraceServiceRequest.FromString(body), None)
                self.send_response(200)
                self.end_headers()

            def log_message(self, *_: Any) -> None:
                pass

        self._http = ThreadingHTTPServer(("127.0.0.1", 0), ExportHandler)
        threading.Thread(target=self._http.serve_forever, daemon=True).start()
        return self._http.server_port

    def _start_grpc(self) -> int:
        self._grpc = grpc.server(ThreadPoolExecutor(1))
        trace_service_pb2_grpc.add_TraceServiceServicer_to_server(self, self._grpc)
        port: int = self._grpc.add_insecure_port("127.0.0.1:0")
        self._grpc.start()
        return port

    def Export(self, request: Any, context: Any) -> Any:
        """Keeps a batch of spans. gRPC's generated code requires this name and signature."""
        for resource_spans in request.resource_spans:
            resource = _decode_attributes(resource_spans.resource.attributes)
            for scope_spans in resource_spans.scope_spans:
                for span in scope_spans.spans:
                    received = Span(
                        name=span.name,
                        trace_id=span.trace_id.hex(),
                        id=span.span_id.hex(),
                        parent_id=span.parent_span_id.hex(),
                        attributes=_decode_attributes(span.attributes),
                        resource=resource,
                    )
                    self.spans.append(received)
        return trace_service_pb2.ExportTraceServiceResponse()

    def environment(self, protocol: str = "http/protobuf") -> dict[str, str]:
        """Returns the environment variables that make a server export its spans to this collector."""
        endpoint = f"http://127.0.0.1:{self._ports[protocol]}"
        return {"OTEL_EXPORTER_OTLP_ENDPOINT": endpoint, "OTEL_EXPORTER_OTLP_PROTOCOL": protocol}

    def trace(self, trace_id: str) -> list[Span]:
        """Returns the spans of one trace that have arrived so far."""
        return [span for span in self.spans if span.trace_id == trace_id]
