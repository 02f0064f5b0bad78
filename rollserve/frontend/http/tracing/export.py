"""Sends spans to the collector that OpenTelemetry's own variables name."""

import logging
import os
from collections.abc import Sequence

from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExporter, SpanExportResult

from rollserve import logs

_HEADER_LOGGER = "opentelemetry.util.re"
_PROTOCOL_VARIABLES = ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")


class Exporter(SpanExporter):
    """The OTLP exporter for the chosen protocol, which also remembers whether its last export failed."""

    def __init__(self) -> None:
        complaints: list[str] = []
        logging.getLogger(_HEADER_LOGGER).propagate = False  # It would log a malformed header, and any key in it.
        with logs.copying_warnings(complaints.append, _HEADER_LOGGER):
            self._otlp = _otlp_exporter()
        if complaints:
            raise ValueError("the OTLP headers must be pairs such as name=value, with commas between them")
        self.is_failing = False

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        result = self._otlp.export(spans)
        self.is_failing = result is not SpanExportResult.SUCCESS
        return result

    def shutdown(self) -> None:
        self._otlp.shutdown()


def _otlp_exporter() -> SpanExporter:
    protocol = next(filter(None, map(os.environ.get, _PROTOCOL_VARIABLES)), "http/protobuf").strip()
    if protocol == "http/protobuf":
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as HttpExporter

        return HttpExporter()
    if protocol == "grpc":
        # gRPC's fork handlers can crash a worker that is started during an export.
        os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "false")
        from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as GrpcExporter

        return GrpcExporter()
    raise ValueError(f"the OTLP protocol must be http/protobuf or grpc, and not {protocol!r}")
