"""Who may change the server, and the fields of such a request."""

import ipaddress
from collections.abc import Sequence
from typing import Any, TypeVar

from aiohttp import web

from rollserve.config import kinds
from rollserve.config.entries import Entry
from rollserve.config.schema import parse
from rollserve.config.server import ServerSettings
from rollserve.errors import BadRequestError, BodyTooLargeError, ForbiddenError, InvalidRequestError, StartupError
from rollserve.frontend.http.admission import AdmissionControl

T = TypeVar("T")

_PAGE_SIZE = 100
_MAX_BODY_BYTES = 1 << 16


class Fields:
    def __init__(self, given: dict[str, Any], *, has_body: bool = False) -> None:
        self.given = {name: str(value) for name, value in given.items() if value not in (None, "")}
        self.has_body = has_body
        if any("\0" in value for value in self.given.values()):
            raise BadRequestError("A field has a NUL character.")

    def value(self, name: str, kind: kinds.Kind[Any], default: Any) -> Any:
        try:
            return parse(Entry(name, self.given[name], "the request"), kind) if name in self.given else default
        except StartupError as error:
            raise BadRequestError(str(error)) from error

    def required(self, name: str) -> str:
        if name not in self.given:
            raise BadRequestError(f"The parameter {name} is required.")
        return self.given[name]


async def read_fields(request: web.Request, admission: AdmissionControl) -> Fields:
    with admission.admit(request) as admitted:
        payload = await admitted.read()
    if len(payload.body) > _MAX_BODY_BYTES:
        raise BodyTooLargeError(f"The body of a change to a model may have at most {_MAX_BODY_BYTES} bytes.")
    has_body = bool(payload.body.strip())
    try:
        body = payload.json() if has_body else {}
    except InvalidRequestError:
        body = None
    if not isinstance(body, dict):
        raise BadRequestError('Send the fields in the query, or as a JSON object such as {"url": "/models/a"}.')
    return Fields({**request.query, **body}, has_body=has_body)


def page_of(items: Sequence[T], request: web.Request) -> tuple[Sequence[T], dict[str, str]]:
    """Returns the items that the query asks for, and the token of the next page if there is one."""
    fields = Fields(dict(request.query))
    first = fields.value("next_page_token", kinds.integer(0), 0)
    end = first + min(_PAGE_SIZE, fields.value("limit", kinds.integer(1), _PAGE_SIZE))
    return items[first:end], {"nextPageToken": str(end)} if end < len(items) else {}


def check_may_change(request: web.Request, settings: ServerSettings, *, is_open: bool = False) -> None:
    """Loading a model or an adapter runs code. If there is an API key, the middleware has checked it."""
    # Any web page in a local browser connects from loopback too, but these headers reveal it.
    is_browser = "Origin" in request.headers or "Sec-Fetch-Site" in request.headers
    if not settings.api_key and (is_browser or not (is_open or settings.multi_model or _is_local(request))):
        raise ForbiddenError(
            "Models can be changed only from this machine, and not from a web page or through a proxy. "
            "To manage them from elsewhere, set SERVING_API_KEY and send it."
        )


def _is_local(request: web.Request) -> bool:
    if "Forwarded" in request.headers or "X-Forwarded-For" in request.headers:
        return False
    if not request.remote:  # a Unix socket
        return True
    address = ipaddress.ip_address(request.remote)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback
