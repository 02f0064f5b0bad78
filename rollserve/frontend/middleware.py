"""What every route shares: the request id, the API key, and errors in the caller's dialect."""

import hmac
import logging
import random
import re

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from rollserve.config.server import ServerSettings
from rollserve.errors import (
    MethodNotAllowedError,
    OverloadedError,
    RequestError,
    RouteNotFoundError,
    UnauthorizedError,
    UnavailableError,
)
from rollserve.frontend.dialects import errors

logger = logging.getLogger(__name__)

KEEPS_NO_TYPE = web.ResponseKey("keeps_no_type", bool)  # aiohttp adds a Content-Type where a handler set none

_ID = web.RequestKey("id", str)
_HEALTH_PATHS = ("/ping", "/health")
_TGI_PATHS = ("/", "/generate", "/generate_stream", "/tokenize", "/info", "/health")
_REQUEST_ID = re.compile(r"[!-~]{1,128}")
_ERROR_HEADERS: dict[type[RequestError], dict[str, str]] = {
    OverloadedError: {"Retry-After": "1"},
    UnavailableError: {"Retry-After": "5"},
    UnauthorizedError: {"WWW-Authenticate": "Bearer"},
}


def json_reply(body: object, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(body), status=status, content_type="application/json")


def install_middleware(app: web.Application, settings: ServerSettings) -> None:
    def refuse(request: web.Request, error: RequestError) -> web.Response:
        if request.path.startswith("/v1/"):
            status, body = errors.openai_error(error)
        else:
            status, body = errors.tgi_error(error) if request.path in _TGI_PATHS else errors.lmi_error(error, settings)
        response = json_reply(body, status)
        response.headers.update(_ERROR_HEADERS.get(type(error), {}))
        return response

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            if settings.api_key and request.path not in _HEALTH_PATHS:
                _check_key(request, settings.api_key)
            return await handler(request)
        except RequestError as error:
            return refuse(request, error)
        except web.HTTPNotFound:
            return refuse(request, RouteNotFoundError("There is no such route. /openapi.json lists them all."))
        except web.HTTPMethodNotAllowed as error:
            response = refuse(request, MethodNotAllowedError(f"This route takes only {error.headers['Allow']}."))
            response.headers["Allow"] = error.headers["Allow"]
            return response
        except ConnectionError:  # the client has gone, so nobody reads this
            return web.Response(status=499)
        except Exception:
            if request.writer.output_size:  # in mid-stream; aiohttp logs it and drops the connection
                raise
            logger.exception("a request failed")
            return refuse(request, RequestError("The server failed on this request; its log has the details."))

    async def finish_headers(request: web.Request, response: web.StreamResponse) -> None:
        response.headers[settings.request_id_header] = request_id(request, settings)
        if response.get(KEEPS_NO_TYPE):
            response.headers.pop("Content-Type", None)

    app.middlewares.append(guard)
    app.on_response_prepare.append(finish_headers)


def request_id(request: web.Request, settings: ServerSettings) -> str:
    if (known := request.get(_ID)) is None:
        given = request.headers.get(settings.request_id_header) or request.headers.get("X-Amzn-SageMaker-Inference-Id")
        known = request[_ID] = given if given and _REQUEST_ID.fullmatch(given) else _new_id()
    return known


def _new_id() -> str:
    """A version 4 UUID at a tenth of the cost of uuid4(), whose secrecy a request id does not need."""
    digits = f"{random.getrandbits(120):030x}"
    return f"{digits[:8]}-{digits[8:12]}-4{digits[12:15]}-8{digits[15:18]}-{digits[18:]}"


def _check_key(request: web.Request, key: str) -> None:
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    given, expected = (text.strip().encode(errors="surrogateescape") for text in (token, key))
    if scheme.lower() != "bearer" or not hmac.compare_digest(given, expected):
        raise UnauthorizedError("This server needs its API key. Send the header `Authorization: Bearer KEY`.")
