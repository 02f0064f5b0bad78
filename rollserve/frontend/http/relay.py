"""Passes an unparsed request to a handler, and its response back."""

import re

from aiohttp import web

from rollserve.config.adapters import Adapter
from rollserve.config.entries import printable
from rollserve.config.server import ServerSettings
from rollserve.dialects.call import JSON_LINES
from rollserve.dialects.errors import lmi_generation_error
from rollserve.errors import BadRequestError, RequestError
from rollserve.frontend.fleet.pool import Pool
from rollserve.frontend.http.middleware import REQUEST_CONTEXT
from rollserve.frontend.http.writer import ResponseWriter
from rollserve.protocol import Invocation, Reply

_HEADER_NAME = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_SET_BY_SERVER = ("connection", "content-length", "keep-alive", "trailer", "transfer-encoding", "upgrade")


async def relay(
    writer: ResponseWriter, invocation: Invocation, pool: Pool, adapter: Adapter | None
) -> web.StreamResponse:
    with pool.submit([invocation], writer.context, adapters=[adapter]) as handle:
        _, reply = await handle.next()
        assert isinstance(reply, Reply)
        if not 200 <= reply.status <= 599:
            raise RequestError(f"The handler set the status {reply.status}. Use one from 200 to 599.")
        reason = printable(reply.reason) if reply.reason else None
        headers = {
            name: printable(value)
            for name, value in reply.headers.items()
            if _HEADER_NAME.fullmatch(name) and name.lower() not in _SET_BY_SERVER
        }
        if reply.is_terminal:
            return writer.whole(reply.body, headers, reply.status, reason)
        await writer.open(headers, reply.status, reason)
        try:
            while not reply.is_terminal:
                await writer.write(reply.body)
                _, reply = await handle.next()
                assert isinstance(reply, Reply)
        except RequestError as error:
            return await writer.close(JSON_LINES.encode([lmi_generation_error(error)]), failure=error.status)
        return await writer.close(reply.body, failure=reply.status if reply.status >= 300 else None)


def invocation_of(request: web.Request, body: bytes, settings: ServerSettings) -> Invocation:
    function = request.headers.get("handler")
    if function and not (settings.allow_handler_override and function.isidentifier()):
        raise BadRequestError(
            "The handler header needs a function's name, and ALLOW_REQUEST_HANDLER_OVERRIDE=true on the server."
        )
    # The body is already decompressed, and the handler must not see the server's key.
    hidden = (b"content-encoding", b"authorization", b"x-api-key") if settings.api_key else (b"content-encoding",)
    headers = {
        name.decode("latin-1"): value.decode(errors="replace")
        for name, value in request.raw_headers
        if name.lower() not in hidden
    }
    if accept := request.headers.get("X-Amzn-SageMaker-Accept"):  # Streaming calls send this in place of Accept.
        headers["Accept"] = printable(accept)
    context = request[REQUEST_CONTEXT]
    if context.timeline:
        own = context.timeline.headers
        headers = {name: value for name, value in headers.items() if name.lower() not in own} | own
    query = list(request.query.items()) if request.query_string else []
    return Invocation(body, headers, query, context.request_id, function)
