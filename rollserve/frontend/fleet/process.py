"""Starts, talks to and ends a worker's process."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
import sys
from asyncio import StreamReader, StreamWriter
from asyncio.subprocess import DEVNULL, Process
from collections import deque
from collections.abc import AsyncIterator, Iterator

from rollserve import logs, reaper
from rollserve.config.entries import printable
from rollserve.config.environment import Environment
from rollserve.config.model import ModelSettings
from rollserve.config.secrets import hide_secrets_in
from rollserve.protocol import (
    BodyPart,
    FrameReader,
    FromWorker,
    Load,
    Placement,
    Reply,
    Step,
    ToWorker,
    frame,
    in_parts,
)

logger = logging.getLogger(__name__)

MEMORY_ENDING = "was killed by SIGKILL, which often means that memory ran out"

_READ_BYTES = 1 << 16
_WRITE_BYTES = 1 << 20
_EXIT_GRACE_S = 3
_MAX_LAST_LINE = 1000


class WorkerProcess:
    """The socket is one of a pair that the worker inherits, so it has no name that another process could open."""

    def __init__(
        self, name: str, process: Process, reader: StreamReader, writer: StreamWriter, output: socket.socket, tag: str
    ) -> None:
        self.pid = process.pid
        self.last_line = ""  # of its output; after a crash, usually the exception
        self._name = name
        self._process = process
        self._reader, self._writer = reader, writer
        self._kill_reason: str | None = None
        self._outgoing: deque[Iterator[ToWorker | FromWorker]] = deque()
        self._relay = asyncio.create_task(self._relay_output(output))
        self._reaper = asyncio.create_task(self._reap(tag))

    @classmethod
    async def start(cls, name: str, load: Load) -> "WorkerProcess":
        settings, shared = load.model.settings, [] if load.weights_file is None else [load.weights_file]
        (ours, theirs), (output, their_output) = socket.socketpair(), socket.socketpair()
        python = settings.python_executable or sys.executable
        tag = reaper.new_tag()
        with theirs, their_output:
            try:
                process = await asyncio.create_subprocess_exec(
                    *(python, "-P", "-m", "rollserve.worker", str(theirs.fileno())),
                    pass_fds=[theirs.fileno(), *shared],
                    stdin=DEVNULL,
                    stdout=their_output.fileno(),
                    stderr=their_output.fileno(),
                    env=worker_environment(settings, load.placement) | {reaper.VARIABLE: tag},
                    start_new_session=True,  # so that Ctrl-C reaches only the front-end, and we can end its children
                )
            except OSError as error:
                ours.close()
                output.close()
                raise settings.refusal("python_executable", f"cannot run {python}: {error.strerror}.") from error
        return cls(name, process, *await asyncio.open_unix_connection(sock=ours), output, tag)

    def send(self, message: ToWorker) -> None:
        """Small messages from one turn of the event loop go out in one write. Large ones get a turn each."""
        self._outgoing.append(in_parts(message))
        if len(self._outgoing) == 1:
            asyncio.get_running_loop().call_soon(self._flush)

    def _flush(self) -> None:
        frames, size = [], 0
        while self._outgoing and size < _WRITE_BYTES:
            if (message := next(self._outgoing[0], None)) is None:
                self._outgoing.popleft()
            else:
                frames.append(frame(message))
                size += len(frames[-1])
        if self._writer.is_closing():
            self._outgoing.clear()
        else:
            self._writer.writelines(frames)
        if self._outgoing:
            asyncio.get_running_loop().call_soon(self._flush)

    async def messages(self) -> AsyncIterator[FromWorker]:
        """Ends when the worker does."""
        frames: FrameReader[FromWorker] = FrameReader(FromWorker)
        parts: dict[int, list[bytes]] = {}
        with contextlib.suppress(ConnectionError):
            while data := await self._reader.read(_READ_BYTES):
                for message in frames.feed(data):
                    if isinstance(message, BodyPart):
                        parts.setdefault(message.id, []).append(message.data)
                        continue
                    for event in message.events if parts and isinstance(message, Step) else ():
                        if isinstance(event, Reply) and event.id in parts:
                            event.body = await asyncio.to_thread(b"".join, parts.pop(event.id))  # without the GIL
                    yield message

    def hang_up(self) -> None:
        """Asks the worker to exit."""
        self._writer.close()

    def kill(self, reason: str) -> None:
        if self._process.returncode is None:
            self._kill_reason = self._kill_reason or reason
            self._kill_group()

    async def close(self) -> str:
        """Ends the process, if it has not ended already, and says how it ended."""
        self.hang_up()
        await asyncio.wait([self._reaper], timeout=_EXIT_GRACE_S)
        self.kill("did not exit when its socket closed")
        await asyncio.wait([self._reaper])
        await asyncio.wait([self._relay], timeout=1)
        self._relay.cancel()
        code = self._process.returncode or 0
        if self._kill_reason:
            return f"{self._kill_reason}, and was killed"
        if code == -signal.SIGKILL:
            return MEMORY_ENDING
        if code < 0:
            return f"was killed by {next((s.name for s in signal.Signals if s == -code), f'signal {-code}')}"
        return f"exited with code {code}"

    async def _reap(self, tag: str) -> None:
        await self._process.wait()
        self._kill_group()
        await asyncio.to_thread(reaper.end, tag)

    def _kill_group(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)

    async def _relay_output(self, output: socket.socket) -> None:
        reader, writer = await asyncio.open_unix_connection(sock=output)
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            rest = b""
            while data := await reader.read(_READ_BYTES):
                *lines, rest = (rest + data).split(b"\n")
                if len(rest) > _READ_BYTES:
                    lines, rest = [*lines, rest], b""
                for line in lines:
                    self._log(line)
            self._log(rest)

    def _log(self, line: bytes) -> None:
        for record in logs.read_line(line):
            self.last_line = printable(hide_secrets_in(record.text).rstrip().rpartition("\n")[2][:_MAX_LAST_LINE])
            logger.log(record.level, "%s", record.text, extra={"worker": self._name, "request_id": record.request_id})


def worker_environment(settings: ModelSettings, placement: Placement) -> dict[str, str]:
    withheld = Environment(os.environ).names_of("api_key")
    inherited = {name: value for name, value in os.environ.items() if name not in withheld}
    return {
        "TOKENIZERS_PARALLELISM": "false",
        "PYTHONFAULTHANDLER": "1",
        "SPT_NOENV": "1",  # Stops setproctitle, which vLLM and Ray use, from overwriting the reaper's tag.
        **inherited,
        "PYTHONUNBUFFERED": "1",
        "OMP_NUM_THREADS": str(placement.num_threads),
        "CUDA_VISIBLE_DEVICES": ",".join(placement.gpus),
        **(settings.env or {}),
    }
