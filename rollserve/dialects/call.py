"""The base class of parsed requests, and the state of their replies."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field

import msgspec

from rollserve.dialects.errors import lmi_generation_error
from rollserve.errors import RequestError
from rollserve.protocol import FinishReason, Generation, PromptReport, Token, ToolCall, Update


@dataclass(frozen=True)
class Framing:
    """How a stream delimits JSON chunks. Each chunk ends with its delimiter, since proxies split anywhere."""

    content_type: str
    prefix: bytes
    suffix: bytes
    terminator: bytes = b""

    def encode(self, chunks: Iterable[object]) -> bytes:
        return b"".join(self.prefix + msgspec.json.encode(chunk) + self.suffix for chunk in chunks)


JSON_LINES = Framing("application/jsonlines", b"", b"\n")
SSE = Framing("text/event-stream", b"data: ", b"\n\n")
OPENAI_SSE = Framing("text/event-stream", b"data: ", b"\n\n", b"data: [DONE]\n\n")


@dataclass
class Transcript:
    """One generation's updates so far."""

    prompt: PromptReport = field(default_factory=lambda: PromptReport(0))
    tokens: list[Token] = field(default_factory=list)
    finish: FinishReason | None = None
    calls: list[ToolCall] = field(default_factory=list)
    _content: list[str] = field(default_factory=list)

    def record(self, update: Update) -> None:
        self.prompt = update.prompt or self.prompt
        self.tokens += update.tokens
        self.finish = update.finish
        self.calls += update.calls
        self._content.append(joined(update.tokens) if update.content is None else update.content)

    @property
    def text(self) -> str:
        return "".join(self._content)

    @property
    def logprob(self) -> float:
        return sum(token.logprob or 0.0 for token in self.tokens)

    @property
    def mean_logprob(self) -> float:
        return self.logprob / max(1, len(self.tokens))


def joined(tokens: Iterable[Token]) -> str:
    return "".join(token.text for token in tokens)


class Call(ABC):
    """A parsed request. Transcripts and indices are in the order of `generations`."""

    generations: list[Generation]
    framing: Framing | None  # None for a reply in one piece
    content_type = "application/json"  # of a reply in one piece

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
