"""Downloads over HTTP."""

import contextlib
import http.client
import re
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rollserve.config.entries import hide_url_secrets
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
                    f"{hide_url_secrets(url)} redirects to {hide_url_secrets(arguments[-1])}, "
                    "which model_url_pattern does not allow."
                )
            return super().redirect_request(*arguments)

    try:
        with urllib.request.build_opener(Redirects).open(url, timeout=_TIMEOUT_S) as response:
            yield response
    except (OSError, http.client.HTTPException, ValueError) as error:
        raise StartupError(
            f"Cannot download {hide_url_secrets(url)}: {hide_url_secrets(str(error))}. Check the URL and the network."
        ) from error


def save(response: http.client.HTTPResponse, path: Path, report: Report) -> None:
    total, done = response.length, 0
    with path.open("wb") as file:
        while data := response.read(1 << 20):
            done += file.write(data)
            report(f"downloading {path.name}: {megabytes(done, total)}")
    if total is not None and done < total:
        raise StartupError(f"The download of {path.name} ended after {done} of {total} bytes. Start again.")
