"""Reads what a request says besides its path: its body, and SageMaker's custom attributes."""

from aiohttp import web

from rollserve.errors import BodyTooLargeError, InvalidRequestError
from rollserve.payloads import Payload
from rollserve.protocol import custom_attributes


async def read_payload(request: web.Request, max_bytes: int) -> Payload:
    try:
        if (request.content_length or 0) <= max_bytes:
            return Payload(await request.read(), request.headers.get("Content-Type"))
    except web.HTTPRequestEntityTooLarge:
        pass
    except web.RequestPayloadError as error:
        raise InvalidRequestError("The body does not match its Content-Encoding or Content-Length.") from error
    raise BodyTooLargeError(f"The body is larger than max_request_size, which is {max_bytes} bytes.")


def routing_value(request: web.Request, name: str) -> str | None:
    """From the query, else a header, else the custom attributes."""
    value = (request.query.get(name) if request.query_string else None) or request.headers.get(name)
    attributes = request.headers.get("X-Amzn-SageMaker-Custom-Attributes")
    return value or (custom_attributes(attributes).get(name) if attributes else None) or None
