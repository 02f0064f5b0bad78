"""An OpenTelemetry collector on loopback, over HTTP or gRPC."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages, trace_service_pb2_grpc as service

from tests.support.mocks import QuietHandler, on_loopback
from tests.support.server import eventually


@dataclass
class Span:
    name: str
    trace_id: str
    id: str
    parent_id: str
    start_ns: int
    end_ns: int
    has_failed: bool
    attributes: dict
    resource: dict


class Collector:
    def __init__(self):
        self.spans, self.url, self.status = [], "", 200

    @property
    def env(self):
        """The variables that make a server send its traces here without delay."""
        standard = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": self.url,
            "OTEL_BSP_SCHEDULE_DELAY": 20,
            "OTEL_SDK_DISABLED": "false",
        }
        return {"SERVING_TRACING": "true", **standard}

    def Export(self, request, context=None):  # noqa: N802
        for resource in request.resource_spans:
            for span in (span for scope in resource.scope_spans for span in scope.spans):
                ids = span.trace_id.hex(), span.span_id.hex(), span.parent_span_id.hex()
                times, has_failed = (span.start_time_unix_nano, span.end_time_unix_nano), span.status.code == 2
                attributes = _values(span.attributes), _values(resource.resource.attributes)
                self.spans.append(Span(span.name, *ids, *times, has_failed, *attributes))
        return messages.ExportTraceServiceResponse()

    def trace(self, request_id):
        """Waits for a request's span, and returns it with those below it."""
        (root,) = eventually(lambda: [s for s in self.spans if s.attributes.get("rollserve.request_id") == request_id])
        return root, [span for span in self.spans if span.parent_id == root.id]


def _values(attributes):
    def plain(value):
        ((_, content),) = value.ListFields()
        return list(map(plain, content.values)) if value.HasField("array_value") else content

    return {each.key: plain(each.value) for each in attributes}


@contextlib.contextmanager
def over_http():
    collector = Collector()

    class Handler(QuietHandler):
        def do_POST(self):  # noqa: N802
            body = self.rfile.read(int(self.headers["Content-Length"]))
            if (status := collector.status if self.path == "/v1/traces" else 404) == 200:
                collector.Export(messages.ExportTraceServiceRequest.FromString(body))
            self.send_response(status)
            self.end_headers()

    with on_loopback(Handler) as server:
        collector.url = server.url
        yield collector


@contextlib.contextmanager
def over_grpc():
    collector, server = Collector(), grpc.server(ThreadPoolExecutor(1))
    service.add_TraceServiceServicer_to_server(collector, server)
    collector.url = f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    try:
        yield collector
    finally:
        server.stop(None).wait()
