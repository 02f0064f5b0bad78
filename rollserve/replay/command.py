"""Runs a replay from the command's arguments, and prints its progress and its report."""

import argparse
import asyncio
import contextlib
import sys
import time
from collections.abc import Iterator
from urllib.parse import urlsplit

from rollserve.config.entries import printable
from rollserve.config.secrets import shown_location
from rollserve.errors import StartupError
from rollserve.replay.captures import Damaged, Exchange, read_captures
from rollserve.replay.report import Report
from rollserve.replay.sending import Options, Replay

_PROGRESS_INTERVAL_S = 2.0
_INTERRUPTED = 130  # as a shell reports Ctrl-C


def replay(arguments: argparse.Namespace) -> tuple[str, int]:
    """Returns the report and the exit code."""
    shown_at = time.monotonic()

    def show_progress(report: Report) -> None:
        nonlocal shown_at
        if time.monotonic() - shown_at >= _PROGRESS_INTERVAL_S:
            shown_at = time.monotonic()
            print(f"{report.num_compared} replayed, {report.num_differed} differed", file=sys.stderr)

    try:
        options = Options(
            _url(arguments.url),
            _url(arguments.against) if arguments.against is not None else None,
            dict(map(_header, arguments.header)),
            arguments.concurrency,
            arguments.timeout,
            arguments.tolerance,
            arguments.samples_by_default,
        )
        lines = read_captures(arguments.files, needs_replies=not options.against)
        report = _run(Replay(options, show_progress), lines)
    except StartupError as error:
        print(printable(str(error)), file=sys.stderr)
        return "", 2
    text = report.as_json() if arguments.json else report.as_text()
    if report.was_interrupted:
        print("Interrupted, so the report covers only part of the requests.", file=sys.stderr)
        return text, _INTERRUPTED
    if not report.num_compared:
        print("No request could be replayed. Name Data Capture's files, or bodies with --against.", file=sys.stderr)
        return text if report.num_damaged else "", 2
    return text, 0 if report.is_ok else 1


def _run(replaying: Replay, lines: Iterator[Exchange | Damaged]) -> Report:
    try:
        asyncio.run(replaying.run(lines))
    except KeyboardInterrupt:
        replaying.report.was_interrupted = True
    return replaying.report


def _url(text: str) -> str:
    with contextlib.suppress(ValueError):
        url = urlsplit(text)
        if url.scheme in ("http", "https") and url.hostname and url.port != 0:
            return url._replace(path="/invocations").geturl() if url.path in ("", "/") else text
    raise StartupError(f"{shown_location(text)} is not a URL. Write it like http://127.0.0.1:8080.")


def _header(text: str) -> tuple[str, str]:
    name, colon, value = text.partition(":")
    if not (colon and text.isprintable() and name.replace("-", "_").isidentifier()):
        raise StartupError("A header must be one line, like -H 'Authorization: Bearer KEY'.")
    return name.lower(), value.strip()
