"""What every route shares: the request's context, access control, errors in the caller's dialect, and logging."""

import logging
import random
import re
import time

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from rollserve import errors
from rollserve.config import kinds
from rollserve.config.server import ServerSettings
from rollserve.dialects.table import dialect_of
from rollserve.frontend.fleet.jobs import RequestContext
from rollserve.frontend.fleet.stats import ModelStats, RecentError, RequestStats
from rollserve.frontend.http import access
from rollserve.frontend.http.causes import cause_of
from rollserve.frontend.http.tracing import Tracer

logger = logging.getLogger(__name__)

REQUEST_CONTEXT = web.RequestKey("context", RequestContext)
REQUEST_BODY = web.RequestKey("body", bytes)  # where two dialects share a route
SERVED_BY = web.RequestKey[tuple[ModelStats, bytes]]("served by")  # the model's counts, and the request's body

_CLIENT_GONE = 499  # nginx's status for this; it is recorded but never sent
_REQUEST_ID = re.compile(r"[!-~]{1,128}")
_ERROR_HEADERS: dict[type[errors.RequestError], dict[str, str]] = {
    errors.OverloadedError: {"Retry-After": "1"},
    errors.UnavailableError: {"Retry-After": "5"},
    errors.UnauthorizedError: {"WWW-Authenticate": "Bearer"},
}


class UntypedResponse(web.Response):
    """A response that keeps aiohttp from adding a Content-Type that its handler left out."""


class UntypedStream(web.StreamResponse):
    """A stream without a Content-Type."""


def json_reply(body: object, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(body), status=status, content_type="application/json")


def route_of(request: web.Request) -> str:
    """The template that the request's path matched."""
    resource = request.match_info.route.resource
    return resource.canonical if resource else "unmatched"


class Middleware:
    def __init__(self, settings: ServerSettings, stats: RequestStats, tracer: Tracer | None) -> None:
        self._settings = settings
        self._stats = stats
        self._tracer = tracer

    def install(self, app: web.Application) -> None:
        app.middlewares.append(self._guard)
        app.on_response_prepare.append(self._finish_headers)

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        settings, status = self._settings, _CLIENT_GONE
        response: web.StreamResponse | None = None
        context = request[REQUEST_CONTEXT] = RequestContext(
            _request_id(request, settings), time.monotonic(), settings.request_timeout_s, settings.max_unread_bytes
        )
        end_trace = self._tracer and _is_traced(request) and self._tracer.begin(request, route_of(request), context)
        try:
            try:
                if settings.cors_origins and access.is_preflight(request):
                    response = web.Response(status=204)
                else:
                    if settings.api_key:
                        access.check_key(request, settings.api_key)
                    if asked := request.headers.get("X-Request-Timeout"):
                        context.timeout_s = _shorter_timeout(asked, context.timeout_s)
                    response = await handler(request)
            except Exception as error:
                response = self._refusal(request, error)
            status = context.late_status or response.status
            return response
        finally:
            self._record(request, context, status, response)
            if end_trace:
                end_trace(status)

    def _refusal(self, request: web.Request, error: Exception) -> web.Response:
        headers: dict[str, str] = {}
        match error:
            case errors.RequestError():
                refusal, headers = error, _ERROR_HEADERS.get(type(error), {})
            case web.HTTPNotFound():
                refusal = errors.RouteNotFoundError("There is no such route. /openapi.json lists them all.")
            case web.HTTPMethodNotAllowed():
                headers = {"Allow": error.headers["Allow"]}
                refusal = errors.MethodNotAllowedError(f"This route takes only {headers['Allow']}.")
            case ConnectionError():
                return web.Response(status=_CLIENT_GONE)
            case _ if request.writer.output_size:  # The reply has begun, so aiohttp logs this and disconnects.
                raise error
            case _:
                extra = {"request_id": request[REQUEST_CONTEXT].request_id}
                logger.error("the request failed", exc_info=error, extra=extra)
                refusal = errors.RequestError("The server failed on this request; its log has the details.")
        status, body = dialect_of(request.path, request.get(REQUEST_BODY, b"")).error(refusal, self._settings)
        response = json_reply(body, status)
        response.headers.update(headers)
        return response

    def _record(
        self, request: web.Request, context: RequestContext, status: int, response: web.StreamResponse | None
    ) -> None:
        """The log gets the route and not the URL, whose query may hold anything."""
        route, seconds = route_of(request), time.monotonic() - context.arrived_at
        self._stats.record(route, status, seconds)
        if served := request.pop(SERVED_BY, None):
            stats, body = served
            stats.requests += 1
            stats.request_s += seconds
            if status >= 400 and status != _CLIENT_GONE:
                whole = response.body if isinstance(response, web.Response) else None
                cause = cause_of(whole if isinstance(whole, bytes) else context.late_error, body)
                stats.errors += 1
                stats.recent_errors.append(RecentError(time.time(), context.request_id, status, cause))
        if self._settings.access_log:
            fields = {"request_id": context.request_id, "route": route, "status": status, "seconds": round(seconds, 4)}
            logger.info("%s %s %d in %.3f s", request.method, route, status, seconds, extra=fields)

    async def _finish_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        if context := request.get(REQUEST_CONTEXT):
            response.headers[self._settings.request_id_header] = context.request_id
        if type(response) in (UntypedResponse, UntypedStream):
            response.headers.pop("Content-Type", None)
        if self._settings.cors_origins:
            response.headers.update(access.cors_headers(request, self._settings))


def _is_traced(request: web.Request) -> bool:
    """Health checks, scrapes and the console's polls would crowd out the requests that matter."""
    route = request.match_info.route
    return bool(route.resource) and route.method not in ("GET", "HEAD") and request.path != "/ping"


def _request_id(request: web.Request, settings: ServerSettings) -> str:
    given = request.headers.get(settings.request_id_header) or request.headers.get("X-Amzn-SageMaker-Inference-Id")
    if given and _REQUEST_ID.fullmatch(given):
        return given
    # This UUID costs a tenth of uuid4(), and a request id need not be unguessable.
    digits = f"{random.getrandbits(120):030x}"
    return f"{digits[:8]}-{digits[8:12]}-4{digits[12:15]}-8{digits[15:18]}-{digits[18:]}"


def _shorter_timeout(asked: str, timeout_s: float | None) -> float:
    try:
        asked_s = kinds.positive().parse(asked)
    except ValueError:
        raise errors.BadRequestError("X-Request-Timeout must be a number of seconds above 0.") from None
    return min(asked_s, timeout_s or asked_s)
