"""Reads what a request says besides its path: its body, and SageMaker's custom attributes."""

import json
from typing import Any

import msgspec
from aiohttp import web

from rollserve.errors import BodyTooLargeError, InvalidRequestError, UnsupportedMediaTypeError

_SUPPORTED = "application/json, text/plain"
_FORM = "application/x-www-form-urlencoded"


async def read_body(request: web.Request, max_bytes: int) -> dict[str, Any]:
    """A JSON object. Plain text is taken as `inputs`; JSON that curl or fetch labelled as something else is JSON."""
    media_type = request.content_type.lower() if request.headers.get("Content-Type") else "application/json"
    is_json = media_type == "application/json" or media_type.endswith("+json")
    if not is_json and media_type not in ("text/plain", _FORM):
        raise _unsupported(media_type)
    text = _decode(await _read_bytes(request, max_bytes), request.charset)
    if not is_json and not text.lstrip().startswith("{"):
        if media_type == _FORM:
            raise _unsupported(media_type)
        return {"inputs": text}
    try:
        body = msgspec.json.decode(text)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        problem = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise InvalidRequestError(f'The body is not valid JSON: {problem}. Send, say, {{"inputs": "Hi"}}.') from error
    if not isinstance(body, dict):
        raise InvalidRequestError('The body must be a JSON object, such as {"inputs": "Hi"}.')
    return body


def routing_value(request: web.Request, name: str) -> str | None:
    """From the query, else a header, else the custom attributes."""
    attributes = request.headers.get("X-Amzn-SageMaker-Custom-Attributes", "")
    pairs = (attribute.partition("=") for attribute in attributes.split(";"))
    from_attributes = next((value.strip() for key, _, value in pairs if key.strip() == name), None)
    return request.query.get(name) or request.headers.get(name) or from_attributes or None


async def _read_bytes(request: web.Request, max_bytes: int) -> bytes:
    try:
        if (request.content_length or 0) <= max_bytes:
            return await request.read()
    except web.HTTPRequestEntityTooLarge:
        pass
    except web.RequestPayloadError as error:
        raise InvalidRequestError("The body does not match its Content-Encoding or Content-Length.") from error
    raise BodyTooLargeError(f"The body is larger than max_request_size, which is {max_bytes} bytes.")


def _decode(data: bytes, charset: str | None) -> str:
    encoding = charset or json.detect_encoding(data)
    try:
        text = data.decode(encoding).removeprefix("\ufeff")
        text.encode()  # some encodings can spell half a character
    except LookupError as error:
        raise UnsupportedMediaTypeError(f"The charset {encoding[:40]!r} is unknown. Send UTF-8.") from error
    except ValueError as error:
        raise InvalidRequestError(
            f"The body is not valid {encoding[:40]}. Send UTF-8, or name the charset in Content-Type."
        ) from error
    return text


def _unsupported(media_type: str) -> UnsupportedMediaTypeError:
    return UnsupportedMediaTypeError(f"Content-Type {media_type[:100]!r} is not supported. Send one of: {_SUPPORTED}.")
