"""Fetches an image or a sound that a request names by its URL."""

import http.client
import socket
import string
import threading
from collections.abc import Collection
from contextlib import closing, suppress
from urllib.parse import quote, urljoin, urlsplit

from rollserve import limits
from rollserve.errors import InvalidRequestError

_MAX_REDIRECTS = 5
_CONNECTIONS = {"http": http.client.HTTPConnection, "https": http.client.HTTPSConnection}


def fetch_media(url: str, hosts: Collection[str], most_bytes: int, timeout_s: float) -> bytes:
    """Only these hosts are contacted, also after a redirect. A host with a port admits only that port."""
    expired, sockets = threading.Event(), list[socket.socket]()

    def expire() -> None:  # A socket's own timeout starts again with each byte.
        expired.set()
        for connection in sockets:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    timer = threading.Timer(timeout_s, expire)
    timer.start()
    try:
        for _ in range(_MAX_REDIRECTS + 1):
            parts = urlsplit(url)
            if parts.scheme not in _CONNECTIONS or not {parts.hostname, f"{parts.hostname}:{parts.port}"} & set(hosts):
                raise InvalidRequestError(
                    f"A URL leads to {str(parts.hostname)[:100]}, which option.allowed_media_domains does not list. "
                    "Send the file in a data: URL."
                )
            with closing(_CONNECTIONS[parts.scheme](str(parts.hostname), parts.port, timeout=timeout_s)) as connection:
                connection.connect()
                sockets.append(connection.sock)
                if expired.is_set():
                    raise TimeoutError
                target = quote(parts._replace(scheme="", netloc="", fragment="").geturl(), safe=string.punctuation)
                connection.request("GET", target or "/", headers={"User-Agent": "rollserve"})
                response = connection.getresponse()
                if 300 <= response.status < 400 and (location := response.getheader("Location")):
                    url = urljoin(url, location)
                    continue
                return _body(response, most_bytes, expired)
        raise OSError(f"it redirects more than {_MAX_REDIRECTS} times")
    except (OSError, ValueError, http.client.HTTPException) as error:
        cause = f"that took over {limits.MAX_MEDIA_FETCH_S} seconds" if expired.is_set() else str(error)[:200]
        raise InvalidRequestError(f"A URL cannot be fetched: {cause}. Send the file in a data: URL.") from error
    finally:
        timer.cancel()


def _body(response: http.client.HTTPResponse, most_bytes: int, expired: threading.Event) -> bytes:
    if response.status != 200:
        raise OSError(f"its server answers {response.status}")
    if (response.length or 0) > most_bytes or len(data := response.read(most_bytes + 1)) > most_bytes:
        raise OSError(f"the request's files are larger than the limit of {limits.MAX_FETCHED_MEDIA_BYTES} bytes")
    if expired.is_set():
        raise TimeoutError
    return data
