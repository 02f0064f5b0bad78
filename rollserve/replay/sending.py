"""Sends each request, to one server or to two, and records how the replies compare."""

import asyncio
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import aiohttp

from rollserve.bodies.payloads import Payload
from rollserve.config.entries import printable
from rollserve.config.secrets import hide_secrets_in, shown_location
from rollserve.errors import StartupError
from rollserve.replay.captures import Damaged, Exchange
from rollserve.replay.comparing import Comparison, Difference, samples
from rollserve.replay.report import Report
from rollserve.replay.values import value_of


@dataclass(frozen=True)
class Options:
    url: str
    against: str | None
    headers: dict[str, str]
    concurrency: int
    timeout_s: float
    tolerance: float
    samples_by_default: bool


class _Reply(NamedTuple):
    status: int | None  # None if the connection failed, and then the body says how
    payload: Payload

    def __str__(self) -> str:
        return f"{self.status or 'no reply'}: {self.payload.body[:1000].decode(errors='replace')}"


class Replay:
    def __init__(self, options: Options, on_progress: Callable[[Report], None]) -> None:
        self._options, self._on_progress = options, on_progress
        self.report = Report()
        self._answering: set[str] = set()

    async def run(self, lines: Iterator[Exchange | Damaged]) -> None:
        """Raises StartupError if the captures cannot be read, or a server never answers."""
        options, places = self._options, asyncio.Semaphore(self._options.concurrency)
        http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(total=options.timeout_s),
            cookie_jar=aiohttp.DummyCookieJar(),
        )
        try:
            async with http, asyncio.TaskGroup() as tasks:
                while line := await asyncio.to_thread(next, lines, None):
                    if isinstance(line, Damaged):
                        self.report.add_damaged(line)
                        continue
                    await places.acquire()
                    tasks.create_task(self._compare(http, line)).add_done_callback(lambda _: places.release())
        except* StartupError as errors:
            raise errors.exceptions[0] from None

    async def _compare(self, http: aiohttp.ClientSession, exchange: Exchange) -> None:
        options = self._options
        if options.against:
            expected = await self._send(http, options.against, exchange)
        else:
            assert exchange.reply
            expected = _Reply(200, exchange.reply)  # A capture has no status.
        actual = await self._send(http, options.url, exchange)
        if expected.status != actual.status or actual.status is None:
            self.report.add(exchange.name, [Difference("(status)", str(expected), str(actual))])
        else:
            self.report.num_failed_on_both += actual.status >= 400
            wanted, given = value_of(expected.payload), value_of(actual.payload)
            is_sampled = samples(value_of(exchange.request), wanted, by_default=options.samples_by_default)
            differences = Comparison(options.tolerance, is_sampled).differences(wanted, given)
            self.report.add(exchange.name, differences, is_sampled=is_sampled)
        self._on_progress(self.report)

    async def _send(self, http: aiohttp.ClientSession, url: str, exchange: Exchange) -> _Reply:
        """A capture has no Accept header, so the type of its reply is asked for."""
        captured = {
            "Content-Type": exchange.request.content_type,
            "Accept": exchange.reply and exchange.reply.content_type,
            "X-Amzn-SageMaker-Custom-Attributes": exchange.custom_attributes,
        }
        headers = {name.lower(): printable(value) for name, value in captured.items() if value} | self._options.headers
        shown, began = shown_location(url), time.monotonic()
        try:
            async with http.post(url, data=exchange.request.body, headers=headers, allow_redirects=False) as response:
                payload = Payload(await response.read(), response.headers.get("Content-Type"))
        except (aiohttp.ClientError, TimeoutError) as error:
            is_late = isinstance(error, TimeoutError)
            problem = "it took longer than --timeout" if is_late else hide_secrets_in(str(error))
            if isinstance(error, aiohttp.ClientConnectorError) and url not in self._answering:
                raise StartupError(f"Cannot reach {shown}: {problem}. Check the URL, and start the server.") from error
            return _Reply(None, Payload(problem.encode()))
        self._answering.add(url)
        self.report.seconds[shown].append(time.monotonic() - began)
        return _Reply(response.status, payload)
