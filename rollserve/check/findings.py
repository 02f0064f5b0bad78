"""What a check finds, and what passes between the command and its probe."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Literal

import msgspec

from rollserve.config.effective import Setting
from rollserve.config.entries import hide_url_secrets, printable
from rollserve.config.model import ModelConfig
from rollserve.errors import StartupError
from rollserve.protocol import Placement

Level = Literal["ok", "warning", "unchecked", "blocker"]

END = b"end"  # the probe's last line


class Finding(msgspec.Struct, frozen=True):
    level: Level
    topic: str
    message: str  # unless it is ok, the cause and then the remedy
    claimed_bytes: int = 0  # of its devices' memory, which later models cannot have


class Section(msgspec.Struct):
    name: str
    settings: list[Setting] = []
    findings: list[Finding] = []


class Report(msgspec.Struct):
    server: Section
    models: list[Section] = []

    def count(self, level: Level) -> int:
        return sum(finding.level == level for section in (self.server, *self.models) for finding in section.findings)


class Question(msgspec.Struct, frozen=True):
    """What the probe is asked."""

    model: ModelConfig
    placement: Placement
    num_workers: int  # that start in one place
    taken_bytes: int  # there, by the models before this one
    is_outline: bool  # the model's folder has empty files for weights
    may_install: bool
    scratch: str


class BlockedError(Exception):
    """A check has failed and said so, and those that build on it are skipped."""


class Notes:
    def __init__(self, keep: Callable[[Finding], None]) -> None:
        self._keep = keep

    def add(self, level: Level, topic: str, message: str, claimed_bytes: int = 0) -> None:
        self._keep(Finding(level, topic, printable(hide_url_secrets(" ".join(message.split()))), claimed_bytes))

    @contextlib.contextmanager
    def checking(self, topic: str) -> Iterator[None]:
        """Around code that `serve` runs too: what would stop that is a blocker, and what it would log, a warning."""
        handler, logger = _Warnings(lambda text: self.add("warning", topic, text)), logging.getLogger("rollserve")
        logger.addHandler(handler)
        try:
            yield
        except BlockedError:
            raise
        except (Exception, SystemExit) as error:
            self.add("blocker", topic, _explain(error))
            raise BlockedError from error
        finally:
            logger.removeHandler(handler)


def _explain(error: BaseException) -> str:
    if isinstance(error, StartupError):
        return str(error)
    return f"{type(error).__name__}: {str(error).rstrip('.')}. Run `rollserve serve` for the traceback."


class _Warnings(logging.Handler):
    def __init__(self, keep: Callable[[str], None]) -> None:
        super().__init__(logging.WARNING)
        self._keep = keep

    def emit(self, record: logging.LogRecord) -> None:
        self._keep(record.getMessage())
