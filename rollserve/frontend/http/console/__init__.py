"""The console: static files, which hold no data and so need no API key."""

from collections.abc import Iterator
from importlib import resources
from pathlib import PurePath

from aiohttp import web
from aiohttp.typedefs import Handler

from rollserve.frontend.http.openapi import Route

_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
# The page holds the API key and shows what models and users wrote. So it may run only its own files and talk only to
# this server, and Trusted Types makes the browser refuse any assignment of markup.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",  # A cache could mix old files with new after an upgrade.
}


def routes() -> Iterator[Route]:
    """Each file has a route of its own, so no request names a path on the disk."""
    for file in (resources.files(__name__) / "static").iterdir():
        if content_type := _TYPES.get(PurePath(file.name).suffix):
            path = "/console" if file.name == "index.html" else f"/console/{file.name}"
            yield Route("GET", path, _serving(file.read_bytes(), content_type))
    yield Route("GET", "/console/", _without_slash)
    yield Route("GET", "/", _from_root, "Redirects a browser to the console")


def is_page(request: web.Request) -> bool:
    """Whether the request is for one of these files, or is a browser's visit to the root."""
    if request.path == "/":
        return request.method == "GET" and "text/html" in request.headers.get("Accept", "")
    return request.path.split("/")[:2] == ["", "console"]


def _serving(body: bytes, content_type: str) -> Handler:
    async def serve(request: web.Request) -> web.Response:
        return web.Response(body=body, content_type=content_type, charset="utf-8", headers=_HEADERS)

    return serve


async def _without_slash(request: web.Request) -> web.Response:
    """The page's URLs are relative to /console."""
    return web.Response(status=308, headers={"Location": "../console"})


async def _from_root(request: web.Request) -> web.Response:
    if not is_page(request):
        raise web.HTTPMethodNotAllowed(request.method, ["POST"])
    return web.Response(status=302, headers={"Location": "console", "Vary": "Accept"})
