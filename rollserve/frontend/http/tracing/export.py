"""Sends spans to the collector that OpenTelemetry's own variables name."""

import importlib
import os
from collections.abc import Sequence

from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult

_PACKAGES = {"http/protobuf": "http", "grpc": "grpc"}  # by protocol
_PROTOCOL_VARIABLES = ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")


class Exporter(SpanExporter):
    """The OTLP exporter for the chosen protocol, which also remembers whether its last export failed."""

    def __init__(self) -> None:
        protocol = next(filter(None, map(os.environ.get, _PROTOCOL_VARIABLES)), "http/protobuf").strip()
        if protocol not in _PACKAGES:
            raise ValueError(f"the OTLP protocol must be {' or '.join(_PACKAGES)}, and not {protocol!r}")
        module = importlib.import_module(f"opentelemetry.exporter.otlp.proto.{_PACKAGES[protocol]}.trace_exporter")
        self._otlp: SpanExporter = module.OTLPSpanExporter()
        self.is_failing = False

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        result = self._otlp.export(spans)
        self.is_failing = result is not SpanExportResult.SUCCESS
        return result

    def shutdown(self) -> None:
        self._otlp.shutdown()
