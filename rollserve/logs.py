"""The log: how the front-end writes it, and how a worker's records reach it.

A worker's output is read line by line. Its log records travel among those lines as JSON behind a marker, so that they
keep their level, their request and their line breaks.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import UTC, datetime

import msgspec

from rollserve.config.entries import printable
from rollserve.config.secrets import hide_secrets_in

MARKER = b"\x1e"

_current_request: ContextVar[str | None] = ContextVar("current_request", default=None)
_FIELDS = ("worker", "request_id", "route", "status", "seconds")
_MAX_RECORD_CHARACTERS = 8000  # Even fully escaped, a record then fits in one relayed line.


class WorkerRecord(msgspec.Struct, array_like=True):
    level: int
    text: str
    request_id: str | None = None


class TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        worker, request_id = getattr(record, "worker", None), getattr(record, "request_id", None)
        head = f"{self.formatTime(record, '%Y-%m-%d %H:%M:%S')} {record.levelname:<7} "
        head += (f"{worker}: " if worker else "") + (f"[{request_id}] " if request_id else "")
        lines = hide_secrets_in(super().format(record)).split("\n")
        return "\n".join(printable(head + line.expandtabs()) for line in lines if line.strip())


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = {name: value for name in _FIELDS if (value := getattr(record, name, None)) is not None}
        time, message = datetime.fromtimestamp(record.created, UTC), _shown(super().format(record))
        return msgspec.json.encode({"time": time, "level": record.levelname, "message": message, **fields}).decode()


class WorkerFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        text = _shown(super().format(record))
        pieces = (text[start : start + _MAX_RECORD_CHARACTERS] for start in range(0, len(text), _MAX_RECORD_CHARACTERS))
        records = (WorkerRecord(record.levelno, piece, _current_request.get()) for piece in pieces)
        return b"\n".join(MARKER + msgspec.json.encode(record) for record in records).decode()


class _Warnings(logging.Handler):
    def __init__(self, keep: Callable[[str], object]) -> None:
        super().__init__(logging.WARNING)
        self._keep = keep

    def emit(self, record: logging.LogRecord) -> None:
        self._keep(one_line(record.getMessage()))


def install(formatter: logging.Formatter) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(formatter)
    logging.basicConfig(handlers=[handler], force=True)
    logging.getLogger("rollserve").setLevel(logging.INFO)


@contextmanager
def about(request_id: str) -> Iterator[None]:
    """Tags what a worker's thread or task logs in this block with the request's id."""
    token = _current_request.set(request_id)
    try:
        yield
    finally:
        _current_request.reset(token)


@contextmanager
def copying_warnings(keep: Callable[[str], object], logger_name: str = "rollserve") -> Iterator[None]:
    """Gives `keep` each warning or error that this logger gets in the block, as one line and without secrets."""
    handler, logger = _Warnings(keep), logging.getLogger(logger_name)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


def one_line(text: str) -> str:
    return printable(hide_secrets_in(" ".join(text.split())))


def read_line(line: bytes) -> Iterator[WorkerRecord]:
    """Splits a line of a worker's output into printed text and a log record. Either may be absent."""
    printed, marker, encoded = line.rpartition(MARKER)
    try:
        records = [msgspec.json.decode(encoded, type=WorkerRecord)] if marker else []
    except (msgspec.DecodeError, UnicodeDecodeError):
        records = []
    if text := (printed if records else line).decode(errors="replace").rstrip():
        yield WorkerRecord(logging.INFO, text)
    yield from records


def _shown(text: str) -> str:
    return hide_secrets_in(text).encode(errors="backslashreplace").decode()
