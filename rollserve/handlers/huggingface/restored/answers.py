"""question-answering."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch

from rollserve.bodies.payloads import check_num_inputs
from rollserve.errors import InvalidRequestError
from rollserve.handlers.huggingface import costs
from rollserve.handlers.huggingface.restored.base import WholePipeline

_BATCH = 16
_LEAST_CONTEXT_TOKENS = 2  # in a window
_OVERLAP_TOKENS = 128

_Window = tuple[int, Any, dict[str, list[int]]]  # the index of its example, its Encoding, and the model's inputs


class QuestionAnswering(WholePipeline):
    """Extracts the likeliest span of a context, reading a long one in overlapping windows."""

    def __call__(self, inputs: Any = None, context: Any = None, *, question: Any = None, **parameters: Any) -> Any:
        if context is None:
            pairs = [inputs] if isinstance(inputs, dict) else list(inputs or ())
        else:
            pairs = [{"question": inputs if question is None else question, "context": context}]
        examples = [example for pair in pairs for example in _examples(pair)]
        check_num_inputs(len(examples))
        answers = self._answer(examples, **self._options(parameters))
        return answers[0] if len(answers) == 1 else answers

    @property
    def _context_side(self) -> int:
        """A model that pads on the left, such as XLNet, was trained with the context before the question."""
        return 0 if self.tokenizer.padding_side == "left" else 1

    def _answer(
        self,
        examples: list[tuple[str, str]],
        *,
        topk: int = 1,  # the older name
        top_k: int | None = None,
        max_answer_len: int = 15,
        max_seq_len: int = 384,
        doc_stride: int | None = None,
        handle_impossible_answer: bool = False,
        align_to_words: bool = True,
        **_: Any,  # transformers ignores other names too, and max_question_len with a fast tokenizer.
    ) -> list[Any]:
        top_k, length = top_k or topk, min(max_seq_len, self.tokenizer.model_max_length)
        stride = min(_OVERLAP_TOKENS, length // 2) if doc_stride is None else doc_stride
        num_spans = 2 * top_k + 10 if align_to_words else top_k  # Several spans may widen to the same words.
        found: list[dict[str, dict[str, Any]]] = [{} for _ in examples]
        no_answer = [1.0] * len(examples)
        for owner, encoding, start_logits, end_logits in self._logits(self._windows(examples, length, stride)):
            # The classification token stands for "no answer": it shares in the softmax, and is then set aside.
            null = encoding.ids.index(cls) if (cls := self.tokenizer.cls_token_id) in encoding.ids else None
            outside = torch.tensor([side != self._context_side for side in encoding.sequence_ids])
            shares = ~outside | torch.tensor([index == null for index in range(len(outside))])
            starts, ends = (row.masked_fill(~shares, -1e4).softmax(-1) for row in (start_logits, end_logits))
            no_answer[owner] = min(no_answer[owner], float(starts[null or 0] * ends[null or 0]))
            starts[outside] = ends[outside] = 0
            scores = (starts[:, None] * ends).triu().tril(min(max_answer_len, len(ends)) - 1).flatten()
            for score, place in zip(*scores.topk(min(len(scores), num_spans)), strict=True):
                if score > 0:
                    span = _characters(encoding, *divmod(int(place), len(ends)), align_to_words)
                    _add_answer(found[owner], examples[owner][1], *span, float(score))
        results = []
        for answers, score in zip((list(spans.values()) for spans in found), no_answer, strict=True):
            if handle_impossible_answer or not answers:
                answers.append({"score": score, "start": 0, "end": 0, "answer": ""})
            best = sorted(answers, key=lambda answer: -answer["score"])[:top_k]
            results.append(best[0] if len(best) == 1 else best)
        return results

    def _windows(self, examples: list[tuple[str, str]], length: int, stride: int) -> Iterator[_Window]:
        """Each window has the whole question, so a long question leaves less room for the context and its overlap."""
        tokenizer = self.tokenizer
        for owner, texts in enumerate(examples):
            question, context = (len(tokenizer.encode(text, add_special_tokens=False, verbose=False)) for text in texts)
            room = length - question - tokenizer.num_special_tokens_to_add(pair=True)
            if room < min(context, _LEAST_CONTEXT_TOKENS):
                raise InvalidRequestError(
                    f"The question has {question} tokens, which leaves no room for the context in a window of "
                    f"{length}. Shorten the question, or raise parameters.max_seq_len."
                )
            overlap = stride if stride < room else room // 2
            costs.check_windows(context, length, max(1, room - overlap), "doc_stride")
            encoded = tokenizer(
                *(texts if self._context_side else texts[::-1]),
                truncation="only_second" if self._context_side else "only_first",
                max_length=length,
                stride=overlap,
                return_overflowing_tokens=True,
            )
            for index, encoding in enumerate(encoded.encodings):
                yield owner, encoding, {name: encoded[name][index] for name in tokenizer.model_input_names}

    def _logits(self, windows: Iterator[_Window]) -> Iterator[tuple[int, Any, torch.Tensor, torch.Tensor]]:
        while batch := list(itertools.islice(windows, _BATCH if self._can_pad else 1)):
            padded = self.tokenizer.pad([row for *_, row in batch], padding=len(batch) > 1, return_tensors="pt")
            with torch.inference_mode():
                output = self.model(**padded.to(self.device))
            rows = zip(batch, output.start_logits.float().cpu(), output.end_logits.float().cpu(), strict=True)
            for (owner, encoding, _), starts, ends in rows:
                yield owner, encoding, starts[: len(encoding)], ends[: len(encoding)]


def _examples(pair: Any) -> list[tuple[str, str]]:
    """The question and the context may be lists."""
    sides: list[Any] = [pair.get(name) if isinstance(pair, dict) else None for name in ("question", "context")]
    count = max((len(side) for side in sides if isinstance(side, list)), default=1)
    questions, contexts = (side if isinstance(side, list) else [side] * count for side in sides)
    are_texts = all(isinstance(text, str) and text for text in (*questions, *contexts))
    if not (are_texts and len(questions) == len(contexts) > 0):
        raise InvalidRequestError('Each input needs a question and a context: {"question": "Who?", "context": "..."}.')
    return list(zip(questions, contexts, strict=True))


def _characters(encoding: Any, first: int, last: int, whole_words: bool) -> tuple[int, int]:
    if whole_words:
        side = encoding.sequence_ids[first]
        first_word, last_word = (encoding.word_to_chars(encoding.word_ids[token], side) for token in (first, last))
        return first_word[0], last_word[1]
    return encoding.offsets[first][0], encoding.offsets[last][1]


def _add_answer(answers: dict[str, dict[str, Any]], context: str, start: int, end: int, score: float) -> None:
    """Spans that spell the same answer pool their scores."""
    text = context[start:end]
    answers.setdefault(text.lower(), {"score": 0.0, "start": start, "end": end, "answer": text})["score"] += score
