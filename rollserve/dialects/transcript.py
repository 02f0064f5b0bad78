"""What a request's sequences have generated so far, kept compactly and within the limits on a reply."""

import io
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import msgspec

from rollserve import limits
from rollserve.errors import InvalidRequestError
from rollserve.protocol import FinishReason, Generation, PromptReport, ReplyPart, Token, Update
from rollserve.sampling import UNTIL_THE_WINDOW_IS_FULL

_encode_lines = msgspec.json.Encoder().encode_lines
_decode = msgspec.json.Decoder(Token).decode


class Tokens:
    """Holds tokens as lines of JSON, which take far less memory than the objects do."""

    __slots__ = ("_count", "_lines")

    def __init__(self, *parts: "Tokens") -> None:
        self._lines: bytearray = bytearray().join(part._lines for part in parts)
        self._count = sum(map(len, parts))

    def extend(self, tokens: Sequence[Token]) -> None:
        self._lines += _encode_lines(tokens)
        self._count += len(tokens)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Token]:
        return map(_decode, io.BytesIO(self._lines))


@dataclass(slots=True)
class Part:
    """All the pieces so far of one text, stretch of reasoning or tool call."""

    kind: str
    name: str
    data: bytearray = field(default_factory=bytearray)

    @property
    def text(self) -> str:
        return self.data.decode()


class Transcript:
    """One generation's updates so far."""

    def __init__(self) -> None:
        self.prompt = PromptReport(0)  # without its tokens
        self.prompt_tokens = Tokens()
        self.tokens = Tokens()
        self.finish: FinishReason | None = None
        self.stop = ""
        self.parts: list[Part] = []
        self.num_reasoning_tokens = 0
        self.logprob = 0.0

    def record(self, update: Update) -> None:
        if update.prompt:
            self.prompt = msgspec.structs.replace(update.prompt, tokens=[])
            self.prompt_tokens.extend(update.prompt.tokens)
        self.tokens.extend(update.tokens)
        self.finish, self.stop = update.finish, update.stop
        self.num_reasoning_tokens += update.num_reasoning_tokens
        for token in update.tokens:
            self.logprob += token.logprob or 0.0
        for piece in pieces_of(update):
            if begins_part(piece, self.parts[-1] if self.parts else None):
                self.parts.append(Part(piece.kind, piece.name))
            self.parts[-1].data += piece.text.encode()

    @property
    def text(self) -> str:
        return "".join(part.text for part in self.parts if part.kind == "text")

    @property
    def reasoning(self) -> str:
        return "".join(part.text for part in self.parts if part.kind == "reasoning")

    @property
    def calls(self) -> list[Part]:
        return [part for part in self.parts if part.kind == "call"]

    @property
    def mean_logprob(self) -> float:
        return self.logprob / max(1, len(self.tokens))


class ReplySize:
    """Counts a reply's tokens and log-probabilities, and refuses one that passes a limit.

    Clients often allow far more tokens than they expect, so only alternatives are counted ahead of the work.
    """

    def __init__(self, generations: Sequence[Generation], window: int | None) -> None:
        self._num_tokens = self._num_logprobs = 0
        samplings = (generation.sampling for generation in generations)
        asked = sum(
            min(sampling.max_new_tokens, window or sampling.max_new_tokens) * (1 + sampling.num_top_logprobs)
            for sampling in samplings
            if sampling.num_top_logprobs and sampling.max_new_tokens != UNTIL_THE_WINDOW_IS_FULL
        )
        if asked > limits.MAX_REPLY_LOGPROBS:
            raise _too_many_logprobs()

    @property
    def is_large(self) -> bool:
        """Whether writing the reply takes more than a few milliseconds."""
        return self._num_tokens + self._num_logprobs > 4096

    def add(self, update: Update) -> None:
        self._count(update.tokens)
        if update.prompt:
            self._count(update.prompt.tokens)
            self._num_tokens += len(update.prompt.spans)
        if self._num_logprobs > limits.MAX_REPLY_LOGPROBS:
            raise _too_many_logprobs()
        if self._num_tokens > limits.MAX_REPLY_TOKENS:
            raise InvalidRequestError(
                f"The reply has more tokens than the limit of {limits.MAX_REPLY_TOKENS}. Split the request."
            )

    def _count(self, tokens: Sequence[Token]) -> None:
        self._num_tokens += len(tokens)
        if tokens and tokens[-1].logprob is not None:
            self._num_logprobs += len(tokens) * (1 + len(tokens[-1].top))


def joined(tokens: Iterable[Token]) -> str:
    return "".join(token.text for token in tokens)


def pieces_of(update: Update) -> list[ReplyPart]:
    if update.parts is not None:
        return update.parts
    return [ReplyPart("text", text)] if (text := joined(update.tokens)) else []


def begins_part(piece: ReplyPart, last: Part | None) -> bool:
    return last is None or piece.kind != last.kind or bool(piece.name)


def _too_many_logprobs() -> InvalidRequestError:
    return InvalidRequestError(
        f"The reply would have more log-probabilities than the limit of {limits.MAX_REPLY_LOGPROBS}, counting each "
        "token of each sequence and its alternatives. Ask for fewer sequences, tokens or alternatives."
    )
