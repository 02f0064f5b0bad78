"""What the server itself costs: an echo handler against a bare aiohttp echo server, over 64 connections.

usage: python -m benchmarks.echo
"""

import asyncio
import contextlib
import multiprocessing
import socket
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import uvloop
from aiohttp import web

from benchmarks import serving

CONNECTIONS = 64
SECONDS = 4
ROUNDS = 3
BODY = b'{"inputs": "%s"}' % (b"x" * 200)
REQUEST = b"POST /invocations HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
REQUEST += b"Content-Length: %d\r\n\r\n%s" % (len(BODY), BODY)
HANDLER = """
from djl_python import Output

def handle(inputs):
    return None if inputs.is_empty() else Output().add(inputs.get_as_bytes())
"""


class Client(asyncio.Protocol):
    """As little work as a client can do, since it shares the cores with the server."""

    def __init__(self, latencies: list[float]) -> None:
        self._latencies = latencies

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = transport
        self._send()

    def data_received(self, data: bytes) -> None:
        self._received += data
        if self._received.endswith(BODY):  # anything but the echo stalls this connection, and so shows
            self._latencies.append(time.perf_counter() - self._sent_at)
            self._send()

    def _send(self) -> None:
        self._received, self._sent_at = b"", time.perf_counter()
        self._transport.write(REQUEST)


async def measure(port: int) -> tuple[float, float]:
    """Requests a second, and the 99th percentile of their latency in milliseconds."""
    loop, latencies = asyncio.get_running_loop(), []
    connections = [
        await loop.create_connection(lambda: Client(latencies), "127.0.0.1", port) for _ in range(CONNECTIONS)
    ]
    await asyncio.sleep(0.5)
    latencies.clear()
    start = time.perf_counter()
    await asyncio.sleep(SECONDS)
    rate = len(latencies) / (time.perf_counter() - start)
    for transport, _ in connections:
        transport.close()
    return rate, 1000 * statistics.quantiles(latencies, n=100)[98]


def _serve_bare(listener: socket.socket) -> None:
    async def echo(request: web.Request) -> web.Response:
        return web.Response(body=await request.read())

    app = web.Application()
    app.router.add_post("/invocations", echo)
    web.run_app(
        app, sock=listener, access_log=None, print=None, loop=uvloop.new_event_loop(), handler_cancellation=True
    )


@contextlib.contextmanager
def bare_server() -> Iterator[int]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        process = multiprocessing.Process(target=_serve_bare, args=(listener,))
        process.start()
        try:
            yield listener.getsockname()[1]
        finally:
            process.terminate()
            process.join()


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model.py").write_text(HANDLER)
        with bare_server() as bare, serving.rollserve(folder) as ours:
            rounds = [[uvloop.run(measure(port)) for port in (bare, ours.port)] for _ in range(ROUNDS)]
    print("| | Requests/s | p99 latency |\n|---|---|---|")
    medians = [[statistics.median(result[side][column] for result in rounds) for column in (0, 1)] for side in (0, 1)]
    for label, (rate, p99) in zip(("bare aiohttp", "rollserve, echo handler"), medians, strict=True):
        print(f"| {label} | {rate:,.0f} ({rate / medians[0][0]:.2f}x) | {p99:.1f} ms |")


if __name__ == "__main__":
    main()
