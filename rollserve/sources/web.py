"""Downloads over HTTP."""

import base64
import contextlib
import http.client
import re
import string
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote_to_bytes, urlsplit

from rollserve.config.secrets import shown_location
from rollserve.errors import StartupError
from rollserve.sources.cache import Report, megabytes

_TIMEOUT_S = 60


@contextlib.contextmanager
def opened(url: str, allowed: str | None) -> Iterator[http.client.HTTPResponse]:
    """If `allowed` is given, every redirect must match that pattern too."""

    class Redirects(urllib.request.HTTPRedirectHandler):
        def redirect_request(self, *arguments: Any) -> urllib.request.Request | None:
            if allowed is not None and not re.fullmatch(allowed, arguments[-1]):
                raise StartupError(
                    f"{shown_location(url)} redirects to {shown_location(arguments[-1])}, "
                    "which model_url_pattern does not allow."
                )
            return super().redirect_request(*arguments)

    try:
        with urllib.request.build_opener(Redirects).open(_request(url), timeout=_TIMEOUT_S) as response:
            yield response
    except (ValueError, http.client.InvalidURL):  # Their messages quote parts of the URL.
        raise StartupError(
            f"Cannot download {shown_location(url)}: it is not a valid URL. Percent-encode any password in it."
        ) from None
    except (OSError, http.client.HTTPException) as error:
        raise StartupError(f"Cannot download {shown_location(url)}: {error}. Check the URL and the network.") from error


def _request(url: str) -> urllib.request.Request:
    """As in a browser, a URL may have spaces, and a user and a password. Those are not sent on after a redirect."""
    parts = urlsplit(quote(url, safe=string.punctuation))
    credentials, _, host = parts.netloc.rpartition("@")
    request = urllib.request.Request(parts._replace(netloc=host).geturl())
    if credentials:
        pair = unquote_to_bytes(credentials if ":" in credentials else f"{credentials}:")
        request.add_unredirected_header("Authorization", f"Basic {base64.b64encode(pair).decode()}")
    return request


def save(response: http.client.HTTPResponse, path: Path, report: Report) -> None:
    total, done = response.length, 0
    with path.open("wb") as file:
        while data := response.read(1 << 20):
            done += file.write(data)
            report(f"downloading {path.name}: {megabytes(done, total)}")
    if total is not None and done < total:
        raise StartupError(f"The download of {path.name} ended after {done} of {total} bytes. Start again.")
