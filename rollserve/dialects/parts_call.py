"""What Responses and Messages have in common: one chat, whose reply is a list of parts."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from rollserve.config.model import ModelConfig
from rollserve.dialects.call import NAMED_SSE, Call
from rollserve.dialects.messages import check_not_both
from rollserve.dialects.openai import NamedParameters, sampling_defaults
from rollserve.dialects.transcript import Part, Transcript, begins_part, pieces_of
from rollserve.protocol import Chat, Update

Event = dict[str, Any]


class PartsCall(Call):
    """In a stream, each part has an event that opens it, one for each of its pieces, and one that closes it."""

    def __init__(self, request: NamedParameters, chat: Chat, model: ModelConfig, max_tokens: int | None) -> None:
        check_not_both(chat, request.chosen_grammar())
        self.framing = NAMED_SSE if request.stream else None
        self.generations = request.generations(
            [msgspec.structs.replace(chat, streams_arguments=True)],
            1,
            max_new_tokens=max_tokens or sampling_defaults(model).get("max_new_tokens"),
        )
        self.model_name = request.model or model.settings.served_model_name or model.label
        self._num_opened = 0

    def chunks(self, index: int, update: Update, transcript: Transcript) -> Iterator[Event]:
        if update.prompt:
            yield from self.first_events(transcript)
        for piece in pieces_of(update):
            if begins_part(piece, transcript.parts[self._num_opened - 1] if self._num_opened else None):
                yield from self._close_last(transcript)
                yield from self.opening(self._num_opened, Part(piece.kind, piece.name))
                self._num_opened += 1
            if piece.text:
                yield self.delta(self._num_opened - 1, piece.kind, piece.text)

    def last_chunks(self, transcripts: list[Transcript]) -> Iterable[Event]:
        return [*self._close_last(transcripts[0]), *self.last_events(transcripts[0])]

    def _close_last(self, transcript: Transcript) -> Iterable[Event]:
        return self.closing(self._num_opened - 1, transcript) if self._num_opened else ()

    @abstractmethod
    def first_events(self, transcript: Transcript) -> Iterable[Event]: ...

    @abstractmethod
    def opening(self, index: int, empty: Part) -> Iterable[Event]: ...

    @abstractmethod
    def delta(self, index: int, kind: str, text: str) -> Event: ...

    @abstractmethod
    def closing(self, index: int, transcript: Transcript) -> Iterable[Event]: ...

    @abstractmethod
    def last_events(self, transcript: Transcript) -> Iterable[Event]: ...
