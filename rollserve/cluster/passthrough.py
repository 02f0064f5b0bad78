"""An ASGI application that streams each request to a server's Unix socket, and its reply back. It knows no route."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any

import aiohttp
from yarl import URL

Message = Mapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]

_HOP_BY_HOP = {b"connection", b"expect", b"keep-alive", b"te", b"trailer", b"transfer-encoding", b"upgrade"}
_ADDED_BY_RAY = {b"date", b"server", b"x-request-id"}  # Ray gives the request the same id.


def connect(socket_path: str) -> aiohttp.ClientSession:
    """The session adds no headers, decompresses nothing and keeps no cookies."""
    return aiohttp.ClientSession(
        "http://localhost",
        connector=aiohttp.UnixConnector(socket_path, limit=0),
        timeout=aiohttp.ClientTimeout(),
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
        auto_decompress=False,
    )


class Passthrough:
    def __init__(self, session: aiohttp.ClientSession) -> None:
        self._session = session

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            await self._forward(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            for stage in ("startup", "shutdown"):
                await receive()
                await send({"type": f"lifespan.{stage}.complete"})

    async def _forward(self, scope: Message, receive: Receive, send: Send) -> None:
        """If the client leaves, Ray cancels this call, the connection closes, and the server cancels the work."""
        target = URL.build(path=scope["raw_path"].decode(), query_string=scope["query_string"].decode(), encoded=True)
        has_body = any(name in (b"content-length", b"transfer-encoding") for name, _ in scope["headers"])
        async with self._session.request(
            scope["method"],
            target,
            headers=_request_headers(scope),
            data=_body(receive) if has_body else None,
            allow_redirects=False,
        ) as response:
            headers = [(name.lower(), value) for name, value in response.raw_headers]
            kept = [(name, value) for name, value in headers if name not in _HOP_BY_HOP | _ADDED_BY_RAY]
            await send({"type": "http.response.start", "status": response.status, "headers": kept})
            async for data in response.content.iter_any():
                await send({"type": "http.response.body", "body": data, "more_body": True})
            await send({"type": "http.response.body", "body": b""})


def _request_headers(scope: Message) -> list[tuple[str, str]]:
    given = [(name, value) for name, value in scope["headers"] if name not in _HOP_BY_HOP]
    client = scope["client"][0] if scope.get("client") else "unknown"
    # Without this header, the server would treat every client as local and let it register models.
    forwarded = ("X-Forwarded-For", client)
    return [*((name.decode("latin-1"), value.decode(errors="replace")) for name, value in given), forwarded]


async def _body(receive: Receive) -> AsyncIterator[bytes]:
    while (message := await receive())["type"] == "http.request":
        yield message.get("body", b"")
        if not message.get("more_body"):
            return
    raise ConnectionResetError("The client left before it had sent the whole body.")
