"""Turns the scores of a text's tokens into entities, by each of transformers' strategies of aggregation."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
from tokenizers import Encoding

from rollserve.engine.weights.tensor import Floats
from rollserve.handlers.checkpoint.tokenizer.plain import PlainTokenizer

T = TypeVar("T")
Entity = dict[str, Any]

# How a word gets one score for each label from those of its tokens.
_BY_WORD: dict[str, Callable[[Floats], Floats]] = {
    "first": lambda scores: scores[0],
    "max": lambda scores: scores[scores.max(1).argmax()],
    "average": lambda scores: scores.mean(0),
}


class _Piece(NamedTuple):
    """A token, or a word."""

    text: str
    scores: Floats
    start: int
    end: int
    position: int = 0
    continues_word: bool = False


@dataclass(frozen=True)
class Tagger:
    tokenizer: PlainTokenizer
    labels: Mapping[int, str]
    strategy: str

    def find(self, text: str, encoding: Encoding, spans: Sequence[Sequence[int]], scores: Floats) -> list[Entity]:
        pieces = list(self._tokens(text, encoding, spans, scores))
        if self.strategy == "none":
            return [
                {"entity": self._label(each), "score": float(each.scores.max()), "index": each.position}
                | {"word": each.text, "start": each.start, "end": each.end}
                for each in pieces
            ]
        if combine := _BY_WORD.get(self.strategy):
            words = _runs(pieces, lambda _, token: token.continues_word)
            pieces = [self._joined(word, combine(np.stack([each.scores for each in word]))) for word in words]
        return list(map(self._entity, _runs(pieces, self._continues_entity)))

    def _tokens(
        self, text: str, encoding: Encoding, spans: Sequence[Sequence[int]], scores: Floats
    ) -> Iterator[_Piece]:
        marks_subwords = getattr(self.tokenizer.backend_tokenizer.model, "continuing_subword_prefix", None)
        ids, unknown_id = encoding.ids, self.tokenizer.unk_token_id
        names = self.tokenizer.convert_ids_to_tokens(ids)
        for position in (index for index, is_added in enumerate(encoding.special_tokens_mask) if not is_added):
            (start, end), name = spans[position], names[position] or ""
            if ids[position] == unknown_id:
                name, continues = text[start:end], False
            elif marks_subwords:
                continues = len(name) != len(text[start:end])
            else:
                continues = start > 0 and " " not in text[start - 1 : start + 1]
            yield _Piece(name, scores[position], start, end, position, continues)

    def _label(self, piece: _Piece) -> str:
        return self.labels[int(piece.scores.argmax())]

    def _joined(self, pieces: list[_Piece], scores: Floats) -> _Piece:
        text = self.tokenizer.convert_tokens_to_string([each.text for each in pieces])
        return _Piece(text, scores, pieces[0].start, pieces[-1].end)

    def _continues_entity(self, last: _Piece, piece: _Piece) -> bool:
        last_kind, kind = (
            label[2:] if label[:2] in ("B-", "I-") else label for label in map(self._label, (last, piece))
        )
        return kind == last_kind and not self._label(piece).startswith("B-")

    def _entity(self, pieces: list[_Piece]) -> Entity:
        whole, score = self._joined(pieces, pieces[0].scores), np.mean([each.scores.max() for each in pieces])
        kind = self._label(whole).split("-", 1)[-1]
        return {"entity_group": kind, "score": float(score), "word": whole.text, "start": whole.start, "end": whole.end}


def without_overlaps(entities: list[Entity]) -> list[Entity]:
    """Where overlapping windows of a text both found something, the longer entity stays, or else the surer one."""
    kept: list[Entity] = []
    for entity in sorted(entities, key=lambda each: each["start"]):
        if kept and entity["start"] < kept[-1]["end"]:
            kept[-1] = max(kept[-1], entity, key=lambda each: (each["end"] - each["start"], each["score"]))
        else:
            kept.append(entity)
    return kept


def _runs(items: list[T], continues: Callable[[T, T], bool]) -> list[list[T]]:
    runs: list[list[T]] = []
    for item in items:
        if runs and continues(runs[-1][-1], item):
            runs[-1].append(item)
        else:
            runs.append([item])
    return runs
