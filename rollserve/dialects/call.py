"""The base class of parsed requests, and the framing of their replies."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import msgspec

from rollserve.dialects.errors import lmi_generation_error
from rollserve.dialects.transcript import Transcript
from rollserve.errors import RequestError
from rollserve.protocol import Generation, Invocation, Update

_encode_into = msgspec.json.Encoder().encode_into


@dataclass(frozen=True)
class Framing:
    """How a stream delimits JSON chunks. Each chunk ends with its delimiter, since proxies split anywhere."""

    content_type: str
    prefix: bytes
    suffix: bytes
    terminator: bytes = b""
    names_events: bool = False  # by each chunk's "type"

    def encode(self, chunks: Iterable[Any]) -> bytes:
        if self.names_events:
            return b"".join(b"event: %s\n" % chunk["type"].encode() + SSE.encode([chunk]) for chunk in chunks)
        return b"".join(self.prefix + msgspec.json.encode(chunk) + self.suffix for chunk in chunks)


JSON_LINES = Framing("application/jsonlines", b"", b"\n")
SSE = Framing("text/event-stream", b"data: ", b"\n\n")
OPENAI_SSE = Framing("text/event-stream", b"data: ", b"\n\n", b"data: [DONE]\n\n")
NAMED_SSE = Framing("text/event-stream", b"data: ", b"\n\n", names_events=True)


def json_array(items: Iterable[object]) -> msgspec.Raw:
    """Encodes the items one by one. A list with an item for each token would take many times the memory of its JSON."""
    data = bytearray(b"[")
    for item in items:
        _encode_into(item, data, -1)
        data += b","
    if len(data) > 1:
        data.pop()
    data += b"]"
    return msgspec.Raw(data)


class Call(ABC):
    """A parsed request. Transcripts and indices are in the order of `generations`."""

    generations: list[Generation]
    framing: Framing | None  # None for a reply in one piece
    content_type = "application/json"  # of a reply in one piece
    is_batch = False  # whether it holds many independent records, which take turns in the queue

    def body(self, transcripts: list[Transcript]) -> bytes:
        return msgspec.json.encode(self.whole(transcripts))

    @abstractmethod
    def whole(self, transcripts: list[Transcript]) -> object:
        """The reply in one piece, before it is encoded."""

    # Only a streamed call needs the methods below.

    def chunks(self, index: int, update: Update, transcript: Transcript) -> Iterable[object]:
        """What to stream for an update, which `transcript` already includes."""
        return ()

    def last_chunks(self, transcripts: list[Transcript]) -> Iterable[object]:
        return ()

    def error_chunk(self, error: RequestError) -> object:
        """The last chunk of a stream that fails after it has begun."""
        return lmi_generation_error(error)


class PipelineCall(ABC):
    """A parsed request that a built-in pipeline computes. Its worker answers with one piece, or with several."""

    invocation: Invocation
    framing: Framing | None = None
    content_type = "application/json"

    @abstractmethod
    def body(self, pieces: list[bytes]) -> bytes: ...

    # Only a streamed call needs the methods below.

    def chunks(self, piece: bytes) -> Iterable[object]:
        return ()

    def last_chunks(self, pieces: list[bytes]) -> Iterable[object]:
        return ()
