"""Access control: the API key and CORS."""

import hmac

from aiohttp import web

from rollserve.config.server import ServerSettings
from rollserve.errors import UnauthorizedError
from rollserve.frontend.http import console

_HEALTH_PATHS = ("/ping", "/health")


def check_key(request: web.Request, key: str) -> None:
    if request.path in _HEALTH_PATHS or console.is_page(request):
        return
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    texts = key, token if scheme.lower() == "bearer" else "", request.headers.get("X-Api-Key", "")  # Anthropic's header
    expected, *given = (text.strip().encode(errors="surrogateescape") for text in texts)
    if not any(each and hmac.compare_digest(each, expected) for each in given):
        raise UnauthorizedError("This server needs its API key. Send the header `Authorization: Bearer KEY`.")


def is_preflight(request: web.Request) -> bool:
    """A preflight is a browser asking, without credentials, whether it may send a request."""
    return request.method == "OPTIONS" and "Access-Control-Request-Method" in request.headers


def cors_headers(request: web.Request, settings: ServerSettings) -> dict[str, str]:
    allowed = [origin.rstrip("/") for origin in (settings.cors_origins or "").replace(",", " ").split()]
    origin = "*" if "*" in allowed else request.headers.get("Origin")
    if origin is None or origin not in allowed:
        return {"Vary": "Origin"}
    headers = {"Vary": "Origin", "Access-Control-Allow-Origin": origin}
    if not is_preflight(request):
        return headers | {"Access-Control-Expose-Headers": f"{settings.request_id_header}, Retry-After"}
    return headers | {
        "Access-Control-Allow-Methods": settings.cors_methods,
        "Access-Control-Allow-Headers": settings.cors_headers,
    }
