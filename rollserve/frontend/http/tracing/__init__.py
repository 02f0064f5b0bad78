"""OpenTelemetry traces. Its packages are an extra, so they are imported only if tracing is on."""

from collections.abc import Callable
from typing import Protocol

from aiohttp import web

from rollserve.config.server import ServerSettings
from rollserve.frontend.fleet.jobs import RequestContext

EndTrace = Callable[[int], None]  # given the reply's status


class Tracer(Protocol):
    @property
    def warnings(self) -> list[str]: ...

    def begin(self, request: web.Request, route: str, context: RequestContext) -> EndTrace: ...

    async def close(self) -> None: ...


def tracer_for(settings: ServerSettings) -> Tracer | None:
    if not settings.tracing:
        return None
    try:
        from rollserve.frontend.http.tracing.spans import OpenTelemetryTracer

        return OpenTelemetryTracer()
    except ImportError as error:
        problem = f"OpenTelemetry cannot be imported ({error}). Run `pip install '.[otel]'` in rollserve's folder."
        raise settings.refusal("tracing", problem) from error
    except ValueError as error:
        raise settings.refusal("tracing", f"{str(error).rstrip('.')}. Correct the OTEL_* variables.") from error
