"""Turns one request's token ids into the updates that its client sees."""

import itertools
import math
from collections.abc import Sequence

from rollserve.engine.interface import Delta, Score, flat_token_ids
from rollserve.protocol import FinishReason, Generation, PromptReport, Token, Update
from rollserve.worker.text.detokenizer import Detokenizer
from rollserve.worker.text.replies.parser import ReplyParser
from rollserve.worker.text.stops import find_stop, safe_length
from rollserve.worker.text.vocabulary import Vocabulary

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity
_FINISH_REASONS: dict[str | None, FinishReason] = {"eos": "eos_token", "length": "length"}


class Output:
    """Holds whole tokens back while their text may still change, or may turn out to begin a stop string.

    Each token is therefore sent once, with its own final text, and clients that skip special tokens lose nothing.
    """

    def __init__(
        self,
        rid: int,
        generation: Generation,
        prompt_ids: list[int],
        vocabulary: Vocabulary,
        *,
        continues_prompt: bool,
        parser: ReplyParser | None = None,
    ) -> None:
        self._rid = rid
        self._generation = generation
        self._prompt_ids = prompt_ids
        self._vocabulary = vocabulary
        self._parser = parser
        skipped = vocabulary.special_ids if generation.skip_special_tokens else frozenset()
        self._marker_ids = {vocabulary.added_ids.get(token) for token in (parser.tokens if parser else ())}
        skipped -= self._marker_ids
        self._detokenizer = Detokenizer(vocabulary, prompt_ids if continues_prompt else (), skipped=skipped)
        self._held: list[Token] = []
        self._num_decoded = 0  # held tokens whose text is final
        self._has_started = generation.resumed is not None
        self._replay(generation.resumed or [])

    def update(self, delta: Delta) -> Update | None:
        update = Update(self._rid)
        token_ids = flat_token_ids(delta.token_ids)
        if not self._has_started and (token_ids or delta.finish):
            self._has_started = True
            update.prompt = self._report_prompt(delta)
            if self._generation.sampling.max_new_tokens == 0:  # The step only scored the prompt.
                return Update(self._rid, prompt=update.prompt, finish="length")
        scores = itertools.chain(delta.scores, itertools.repeat(None))
        for number, (token_id, score) in enumerate(zip(token_ids, scores, strict=False), 1):
            if delta.finish == "eos" and number == len(token_ids) and self._hides_end(token_id):
                _attach(self._detokenizer.flush(), self._held)
                self._held.append(self._token(token_id, "", score))
                continue
            self._push(token_id, score)
            if self._generation.stop and (stop := self._cut_at_stop()):
                update.finish, update.stop = "stop_sequence", stop
                break
        else:
            if delta.finish:
                _attach(self._detokenizer.flush(), self._held)
                update.finish = _FINISH_REASONS[delta.finish]
        update.tokens = self._held if update.finish else self._take_final()
        if self._parser:
            _parse(update, self._parser)
        return update if update.tokens or update.prompt or update.finish else None

    def _replay(self, sent: list[int]) -> None:
        """Tokens that were sent had their final text and began no stop string, so none of them is held again."""
        for text in map(self._detokenizer.push, sent):
            if self._parser:
                self._parser.feed(text)

    def _hides_end(self, token_id: int) -> bool:
        """An ordinary token that ends the text is left out of it, as a stop string is."""
        is_marker = token_id in self._marker_ids
        return not (self._generation.include_stop or is_marker or token_id in self._vocabulary.special_ids)

    def _push(self, token_id: int, score: Score | None) -> None:
        self._held.append(self._token(token_id, self._detokenizer.push(token_id), score))
        if not self._detokenizer.is_holding:
            self._num_decoded = len(self._held)
        elif self._held[-1].text:  # This token stays, to take the rest of the text if nothing follows.
            self._num_decoded = len(self._held) - 1

    def _cut_at_stop(self) -> str | None:
        """Returns the stop string, if there is one."""
        if not self._detokenizer.may_complete(self._generation.stop):
            return None
        # Text that the detokenizer holds counts: a newline is a byte token in some vocabularies, and must stop at once.
        undecoded = self._detokenizer.peek() if self._detokenizer.is_holding else ""
        text = "".join(token.text for token in self._held) + undecoded
        if (match := find_stop(text, self._generation.stop)) is None:
            return None
        _attach(undecoded, self._held)
        remaining = match[1] if self._generation.include_stop else match[0]
        for token in self._held:
            token.text = token.text[:remaining]
            remaining -= len(token.text)
        return text[slice(*match)]

    def _take_final(self) -> list[Token]:
        count = self._num_decoded
        if self._generation.stop:
            texts = [token.text for token in self._held[:count]]
            safe = safe_length("".join(texts), self._generation.stop)
            count = sum(end <= safe for end in itertools.accumulate(map(len, texts)))
        final = self._held[:count]
        del self._held[:count]
        self._num_decoded -= count
        return final

    def _report_prompt(self, delta: Delta) -> PromptReport:
        report = PromptReport(len(self._prompt_ids), delta.num_cached_tokens)
        if self._generation.echo:
            detokenizer = Detokenizer(self._vocabulary, skipped=frozenset())
            scores = itertools.chain([None], delta.prompt_scores, itertools.repeat(None))
            for token_id, score in zip(self._prompt_ids, scores, strict=False):
                report.tokens.append(self._token(token_id, detokenizer.push(token_id), score))
            _attach(detokenizer.flush(), report.tokens)
        return report

    def _token(self, token_id: int, text: str, score: Score | None) -> Token:
        token = Token(token_id, text, special=token_id in self._vocabulary.special_ids)
        if score:
            token.logprob = score.logprob if math.isfinite(score.logprob) else _LOWEST_LOGPROB
            token.top = tuple(self._token(i, self._vocabulary.spell(i), Score(logprob)) for i, logprob in score.top)
        return token


def _parse(update: Update, parser: ReplyParser) -> None:
    num_before = parser.num_reasoning_tokens
    update.parts = [part for token in update.tokens for part in parser.feed(token.text)]
    update.num_reasoning_tokens = parser.num_reasoning_tokens - num_before
    if update.finish:
        update.parts += parser.finish(is_cut_short=update.finish != "eos_token")
    if parser.is_done:
        update.finish = "eos_token"


def _attach(text: str, tokens: Sequence[Token]) -> None:
    """Gives text that no token completed to the last ordinary token."""
    if text:
        next((token for token in reversed(tokens) if not token.special), tokens[-1]).text += text
