"""What a check finds, and what passes between the command and its probe."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Literal

import msgspec

from rollserve import logs
from rollserve.config.effective import Setting
from rollserve.config.model import ModelConfig
from rollserve.errors import StartupError
from rollserve.notes import Notes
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


class ProbeRequest(msgspec.Struct, frozen=True):
    model: ModelConfig
    placement: Placement
    num_workers: int  # that start on the same devices
    reserved_bytes: int  # of those devices' memory, for the models before this one
    is_outline: bool  # whether the weight files in the model's folder are placeholders without data
    may_install: bool
    scratch: str


class UncheckedError(StartupError):
    """Planning cannot go on, for a reason that `serve` would not have."""


class Recorder(Notes):
    """Turns planning's notes, warnings and failure into findings."""

    def __init__(self, keep: Callable[[Finding], object]) -> None:
        self._keep = keep

    def ok(self, message: str) -> None:
        self.add("ok", self.topic, message)

    def add(self, level: Level, topic: str, message: str, claimed_bytes: int = 0) -> None:
        self._keep(Finding(level, topic, logs.one_line(message), claimed_bytes))

    @contextlib.contextmanager
    def recording(self, topic: str) -> Iterator[None]:
        """Goes around code that `serve` runs too. An exception ends the block, and becomes a finding."""
        self.begin(topic)
        try:
            with logs.copying_warnings(lambda text: self.add("warning", self.topic, text)):
                yield
        except StartupError as error:
            self.add("unchecked" if isinstance(error, UncheckedError) else "blocker", self.topic, str(error))
        except (Exception, SystemExit) as error:
            cause = f"{type(error).__name__}: {str(error).rstrip('.')}"
            self.add("blocker", self.topic, f"{cause}. Run `rollserve serve` for the traceback.")
