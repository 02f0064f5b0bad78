"""A span for each request, with one below it for each phase of its timeline.

The phases become spans only when the request has ended, so a stream pays nothing for them at each token.
"""

import asyncio
import contextlib
import logging
import time
from functools import partial

from aiohttp import web
from opentelemetry import trace
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from rollserve import __version__
from rollserve.frontend.fleet.jobs import RequestContext
from rollserve.frontend.fleet.registry import in_thread
from rollserve.frontend.fleet.timeline import Phase, Timeline
from rollserve.frontend.http.tracing.export import Exporter

_FLUSH_S = 3  # With the drain's 25 seconds, this stays within the 30 that a platform allows for stopping.
_HANDLER_FAILED = 424
_PROPAGATOR = TraceContextTextMapPropagator()
_NOT_EXPORTED = "Traces are not reaching the collector. The log has the cause; check OTEL_EXPORTER_OTLP_ENDPOINT."


class OpenTelemetryTracer:
    """It has a provider of its own, and leaves the process's global one alone."""

    def __init__(self) -> None:
        resource = Resource.create({"service.name": "rollserve", "service.version": __version__})
        self._provider = TracerProvider(
            resource=resource.merge(OTELResourceDetector().detect()), shutdown_on_exit=False
        )
        self._exporter = Exporter()
        self._provider.add_span_processor(BatchSpanProcessor(self._exporter))
        self._tracer = self._provider.get_tracer("rollserve", __version__)
        logging.getLogger("opentelemetry.trace.span").setLevel(logging.ERROR)  # It would log each bad tracestate.

    @property
    def warnings(self) -> list[str]:
        return [_NOT_EXPORTED] if self._exporter.is_failing else []

    def begin(self, request: web.Request, route: str, context: RequestContext) -> partial[None]:
        """As in the log, the span has the route and not the URL."""
        attributes = {
            "http.request.method": request.method,
            "http.route": route,
            "url.scheme": request.scheme,
            "rollserve.request_id": context.request_id,
        }
        epoch_s = time.time() - time.monotonic()
        span = self._tracer.start_span(
            f"{request.method} {route}",
            _PROPAGATOR.extract(request.headers),
            trace.SpanKind.SERVER,
            attributes,
            start_time=_nanoseconds(epoch_s + context.arrived_at),
        )
        if span.is_recording():
            context.timeline = Timeline(headers={})
            _PROPAGATOR.inject(context.timeline.headers, trace.set_span_in_context(span))
        return partial(self._end, span, context.timeline, epoch_s)

    async def close(self) -> None:
        """Sends the last spans, unless the collector takes too long."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(in_thread(self._provider.shutdown), _FLUSH_S)

    def _end(self, span: trace.Span, timeline: Timeline | None, epoch_s: float, status: int) -> None:
        if timeline is None:
            return
        now = time.monotonic()
        for phase in timeline.phases:
            self._add_phase(phase, span, epoch_s, phase.ended_at or now)
        known: dict[str, str | int | list[str]] = {
            "http.response.status_code": status,
            "gen_ai.request.model": timeline.model,
            "gen_ai.usage.input_tokens": timeline.prompt_tokens,
            "gen_ai.usage.cache_read.input_tokens": timeline.cached_tokens,
            "gen_ai.usage.output_tokens": timeline.generated_tokens,
            "rollserve.adapters": sorted(timeline.adapters),
        }
        span.set_attributes({name: value for name, value in known.items() if value})
        if status >= 500 or status == _HANDLER_FAILED:
            _mark_failed(span, str(status))
        span.end(_nanoseconds(epoch_s + now))

    def _add_phase(self, phase: Phase, parent: trace.Span, epoch_s: float, ended_at: float) -> None:
        context, start_time = trace.set_span_in_context(parent), _nanoseconds(epoch_s + phase.began_at)
        span = self._tracer.start_span(phase.name, context, start_time=start_time)
        span.set_attribute("rollserve.sequence", phase.index)
        if phase.worker:
            span.set_attribute("rollserve.worker", phase.worker)
        if phase.error:
            _mark_failed(span, phase.error)
        span.end(_nanoseconds(epoch_s + ended_at))


def _mark_failed(span: trace.Span, kind: str) -> None:
    span.set_status(trace.StatusCode.ERROR)
    span.set_attribute("error.type", kind)


def _nanoseconds(seconds: float) -> int:
    return int(seconds * 1e9)
