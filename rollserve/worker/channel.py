"""The worker's end of the socket."""

import contextlib
import logging
import os
import queue
import socket
import threading
import time
from collections.abc import Callable

import msgspec

from rollserve.protocol import BodyPart, FrameReader, FromWorker, Invoke, Load, Request, ToWorker, frame, in_parts

logger = logging.getLogger(__name__)

Receiver = Callable[[Request | None], None]

_EXIT_GRACE_S = 2


class Channel:
    """Reads on a thread of its own, so that the worker ends with the front-end even while it loads or hangs."""

    def __init__(self, connection: socket.socket) -> None:
        connection.set_inheritable(False)  # A child would keep the socket open after this worker dies.
        self._connection = connection
        self._sending = threading.Lock()
        self._loads: queue.SimpleQueue[Load] = queue.SimpleQueue()
        self._receiver: Receiver | None = None
        self._parts: list[bytes] = []  # of the next Invoke's body
        threading.Thread(target=self._read, name="channel", daemon=True).start()

    def wait_for_load(self) -> Load:
        return self._loads.get()

    def deliver_to(self, receiver: Receiver) -> None:
        """`receiver` is called on the reading thread with each request, and at the end with None."""
        self._receiver = receiver

    def send(self, message: FromWorker) -> None:
        with self._sending, contextlib.suppress(ConnectionError):  # The reading thread handles a disconnect.
            for part in in_parts(message):
                self._connection.sendall(frame(part))

    def _read(self) -> None:
        frames: FrameReader[ToWorker] = FrameReader(ToWorker)
        try:
            with contextlib.suppress(ConnectionError):
                while data := self._connection.recv(1 << 16):
                    for message in frames.feed(data):
                        self._deliver(message)
        except Exception:
            logger.exception("cannot read from the front-end")
            os._exit(1)
        if self._receiver:
            self._receiver(None)
            time.sleep(_EXIT_GRACE_S)
        os._exit(0)

    def _deliver(self, message: ToWorker) -> None:
        if isinstance(message, Load):
            self._loads.put(message)
        elif isinstance(message, BodyPart):
            self._parts.append(message.data)
        else:
            if self._parts and isinstance(message, Invoke):
                message.invocation = msgspec.structs.replace(message.invocation, body=b"".join(self._parts))
                self._parts = []
            assert self._receiver, "the front-end sends no request before Ready"
            self._receiver(message)
