"""The listening socket and its connections: TLS, header limits and stalled clients."""

import asyncio
import contextlib
import dataclasses
import logging
import ssl
import time
from collections.abc import AsyncIterator

from aiohttp import web
from aiohttp.http import HttpProcessingError

from rollserve.config.kinds import Address
from rollserve.config.server import ServerSettings
from rollserve.errors import StartupError

logger = logging.getLogger(__name__)

MAX_HEADER_BYTES = 16384  # for the request line, and for each header
MAX_HEADERS = 128

_BACKLOG = 2048
_SWEEP_INTERVAL_S = 1.0


@contextlib.asynccontextmanager
async def listening(app: web.Application, settings: ServerSettings) -> AsyncIterator[Address]:
    """Yields the address, with the real port in place of 0."""
    tls = tls_context(settings)
    logger.addFilter(_is_server_error)
    runner = web.AppRunner(
        app,
        handler_cancellation=True,
        logger=logger,
        access_log=None,
        shutdown_timeout=1,
        keepalive_timeout=settings.connection_timeout_s,  # it also ends a connection whose headers never finish
        max_line_size=MAX_HEADER_BYTES,
        max_field_size=MAX_HEADER_BYTES,
        max_headers=MAX_HEADERS,
        auto_decompress=False,  # aiohttp would take half of a gzip stream for all of it
    )
    await runner.setup()
    assert runner.server
    sweeper = asyncio.create_task(_drop_stalled_readers(runner.server, settings.connection_timeout_s))
    try:
        yield await _open(runner, settings.inference_address, tls)
    finally:
        sweeper.cancel()
        await runner.cleanup()


async def _open(runner: web.AppRunner, address: Address, tls: ssl.SSLContext | None) -> Address:
    address = dataclasses.replace(address, is_secure=tls is not None)
    try:
        if address.path:
            await web.UnixSite(runner, address.path, ssl_context=tls, backlog=_BACKLOG).start()
        else:
            await web.TCPSite(runner, address.host, address.port, ssl_context=tls, backlog=_BACKLOG).start()
            address = dataclasses.replace(address, port=runner.addresses[0][1])
    except (OSError, UnicodeError) as error:
        raise StartupError(f"Cannot listen on {address}: {error}. Choose another with --host and --port.") from error
    logger.info("listening on %s", address)
    return address


def tls_context(settings: ServerSettings) -> ssl.SSLContext | None:
    if not settings.certificate_file:
        return None

    def refuse_password() -> str:  # OpenSSL would otherwise prompt on the terminal.
        raise OSError("the key is encrypted")

    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(settings.certificate_file, settings.private_key_file, refuse_password)
    except OSError as error:
        raise settings.refusal(
            "certificate_file",
            f"cannot load it with the key in {settings.private_key_file or 'the same file'}: {error}. Expected a "
            "certificate chain in PEM and, in private_key_file, its unencrypted key in PEM.",
        ) from error
    return context


def _is_server_error(record: logging.LogRecord) -> bool:
    """Drops aiohttp's tracebacks for malformed HTTP, which may quote keys. The client gets an error anyway."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError | web.RequestPayloadError))


async def _drop_stalled_readers(server: web.Server, timeout_s: float) -> None:
    """Aborts each connection whose write buffer has not moved for too long, which cancels its request."""
    waiting: dict[asyncio.Transport, tuple[int, float]] = {}  # how many bytes, and since when
    while True:
        await asyncio.sleep(_SWEEP_INTERVAL_S)
        now, earlier, waiting = time.monotonic(), waiting, {}
        for transport in {*earlier, *(connection.transport for connection in server.connections)}:
            if transport and (size := transport.get_write_buffer_size()):
                since = earlier[transport][1] if transport in earlier and earlier[transport][0] == size else now
                if now - since >= timeout_s:
                    transport.abort()
                else:
                    waiting[transport] = size, since
