"""Passes a request to a handler that reads it by itself, and its response back."""

import contextlib
import re

from aiohttp import web

from rollserve.config.entries import printable
from rollserve.config.server import ServerSettings
from rollserve.errors import BadRequestError, RequestError
from rollserve.frontend.dialects.call import JSON_LINES
from rollserve.frontend.dialects.errors import lmi_generation_error
from rollserve.frontend.middleware import KEEPS_NO_TYPE, request_id
from rollserve.frontend.pool import Pool
from rollserve.protocol import Invocation, Reply

_HEADER_NAME = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_OURS = ("connection", "content-length", "keep-alive", "trailer", "transfer-encoding", "upgrade")


async def relay(request: web.Request, body: bytes, pool: Pool, settings: ServerSettings) -> web.StreamResponse:
    with pool.submit([_invocation(request, body, settings)]) as ticket:
        _, reply = await ticket.next()
        assert isinstance(reply, Reply)
        if not 200 <= reply.status <= 599:
            raise RequestError(f"The handler set the status {reply.status}. Use one from 200 to 599.")
        reason = printable(reply.reason) if reply.reason else None
        response = (web.Response if reply.is_terminal else web.StreamResponse)(status=reply.status, reason=reason)
        for name, value in reply.headers.items():
            if _HEADER_NAME.fullmatch(name) and name.lower() not in _OURS:
                response.headers[name] = printable(value)
        response[KEEPS_NO_TYPE] = "Content-Type" not in response.headers
        if isinstance(response, web.Response):
            response.body = reply.body
            return response
        with contextlib.suppress(ConnectionError):
            await response.prepare(request)
            try:
                while not reply.is_terminal:
                    await response.write(reply.body)
                    _, reply = await ticket.next()
                    assert isinstance(reply, Reply)
                ending = reply.body
            except RequestError as error:
                ending = JSON_LINES.encode([lmi_generation_error(error)])
            await response.write_eof(ending)
        return response


def _invocation(request: web.Request, body: bytes, settings: ServerSettings) -> Invocation:
    function = request.headers.get("handler")
    if function and not settings.allow_handler_override:
        raise BadRequestError("The handler header needs ALLOW_REQUEST_HANDLER_OVERRIDE=true on the server.")
    # The body has been decompressed, and the server's key is not the handler's business.
    hidden = (b"content-encoding", b"authorization") if settings.api_key else (b"content-encoding",)
    headers = {
        name.decode("latin-1"): value.decode(errors="replace")
        for name, value in request.raw_headers
        if name.lower() not in hidden
    }
    query = list(request.query.items()) if request.query_string else []
    return Invocation(body, headers, query, request_id(request, settings), function and printable(function))
