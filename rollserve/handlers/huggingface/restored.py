"""The pipelines that transformers 5 dropped, under their old names and with their old inputs and results."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
import transformers.pipelines as pipelines
from transformers import AutoModelForQuestionAnswering, AutoModelForSeq2SeqLM, Pipeline
from transformers.pipelines import PIPELINE_REGISTRY

from rollserve.bodies.payloads import check_num_inputs
from rollserve.errors import InvalidRequestError
from rollserve.handlers.huggingface import costs

_BATCH = 16
_LEAST_CONTEXT_TOKENS = 2  # in a window

_Window = tuple[int, Any, dict[str, list[int]]]  # the index of its example, its Encoding, and the model's inputs


def register() -> None:
    """Adds the tasks that transformers.pipeline() lacks, for us and for users' scripts."""
    restored: dict[str, Any] = {
        "question-answering": (QuestionAnswering, AutoModelForQuestionAnswering),
        **dict.fromkeys(("text2text-generation", "summarization", "translation"), (TextToText, AutoModelForSeq2SeqLM)),
    }
    tasks = PIPELINE_REGISTRY.supported_tasks
    for task, (pipeline, model) in restored.items():
        if task not in tasks:
            tasks[task] = {"impl": pipeline, "pt": (model,), "default": {}, "type": "text"}
            getattr(pipelines, "REMOVED_TASKS", {}).pop(task, None)
    if tasks["translation"]["impl"] is TextToText:
        PIPELINE_REGISTRY.supported_tasks = _WithLanguagePairs(tasks)


class _WithLanguagePairs(dict[str, Any]):
    """Knows every translation_XX_to_YY."""

    def __contains__(self, task: object) -> bool:
        return super().__contains__(task) or str(task).startswith("translation_")

    def __missing__(self, task: str) -> Any:
        if task not in self:
            raise KeyError(task)
        return self["translation"]


class _WholePipeline(Pipeline):  # type: ignore[misc]
    """Does all of its work in __call__, where it can batch."""

    _load_tokenizer = True
    _load_processor = _load_image_processor = _load_video_processor = _load_feature_extractor = False

    def _sanitize_parameters(self, **parameters: Any) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
        return {}, parameters, {}

    def preprocess(self, *_: Any, **__: Any) -> Any:
        raise TypeError("call the pipeline itself")

    _forward = postprocess = preprocess


class TextToText(_WholePipeline):
    def __call__(self, inputs: str | list[str], **parameters: Any) -> list[Any]:
        texts = [inputs] if isinstance(inputs, str) else list(inputs)
        # Some checkpoints say how each of their tasks is prompted and decoded.
        options = dict((getattr(self.model.config, "task_specific_params", None) or {}).get(self.task, {}))
        options |= self._forward_params | parameters
        options |= options.pop("generate_kwargs", {})
        if "max_new_tokens" in options:
            options.pop("max_length", None)
        elif "max_length" not in options and (self.model.generation_config.max_length or 20) == 20:
            options["max_new_tokens"] = 256
        prefix = options.pop("prefix", None) or getattr(self.model.config, "prefix", None) or ""
        truncation = options.pop("truncation", False)
        size = options.pop("batch_size", None) or costs.batch_size(texts, options, generates=True)
        clean_up = options.pop("clean_up_tokenization_spaces", False)
        source = options.pop("src_lang", None)
        if target := options.pop("tgt_lang", None):
            find_id = getattr(self.tokenizer, "get_lang_id", self.tokenizer.convert_tokens_to_ids)
            options["forced_bos_token_id"] = find_id(target)

        keys = {"summarization": "summary_text", "translation": "translation_text"}
        key = keys.get(self.task.split("_")[0], "generated_text")
        results = []
        for first in range(0, len(texts), size):
            batch = [prefix + text for text in texts[first : first + size]]
            encoded = self._encode(batch, truncation, source).to(self.device)
            ids = self.model.generate(encoded["input_ids"], attention_mask=encoded["attention_mask"], **options)
            decoded = self.tokenizer.batch_decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=clean_up)
            results += [{key: text} for text in decoded]
        each = len(results) // len(texts)
        if each == 1 or isinstance(inputs, str):
            return results
        return [results[first : first + each] for first in range(0, len(results), each)]

    def _encode(self, texts: list[str], truncation: bool | str, language: str | None) -> Any:
        """The language is a setting of the tokenizer, and must not outlast the call."""
        usual = getattr(self.tokenizer, "src_lang", None)
        try:
            if language and usual:
                self.tokenizer.src_lang = language
            return self.tokenizer(texts, padding=True, truncation=truncation, return_tensors="pt")
        finally:
            if language and usual:
                self.tokenizer.src_lang = usual


class QuestionAnswering(_WholePipeline):
    """Extracts the likeliest span of a context, reading a long one in overlapping windows."""

    def __call__(self, inputs: Any = None, context: Any = None, *, question: Any = None, **parameters: Any) -> Any:
        if context is None:
            pairs = [inputs] if isinstance(inputs, dict) else list(inputs or ())
        else:
            pairs = [{"question": inputs if question is None else question, "context": context}]
        examples = [example for pair in pairs for example in _examples(pair)]
        check_num_inputs(len(examples))
        parameters.pop("batch_size", None)
        answers = self._answer(examples, **self._forward_params | parameters)
        return answers[0] if len(answers) == 1 else answers

    def _answer(
        self,
        examples: list[tuple[str, str]],
        *,
        top_k: int = 1,
        max_answer_len: int = 15,
        max_seq_len: int = 384,
        max_question_len: int | None = None,  # transformers reads this only with a slow tokenizer.
        doc_stride: int = 128,
        handle_impossible_answer: bool = False,
        align_to_words: bool = True,
    ) -> list[Any]:
        length = min(max_seq_len, self.tokenizer.model_max_length)
        found: list[dict[str, dict[str, Any]]] = [{} for _ in examples]
        no_answer = [1.0] * len(examples)
        for owner, encoding, start_logits, end_logits in self._logits(self._windows(examples, length, doc_stride)):
            # The first token stands for "no answer": it shares in the softmax, and is then set aside.
            outside = torch.tensor([side != 1 for side in [1, *encoding.sequence_ids[1:]]])
            starts, ends = (row.masked_fill(outside, -torch.inf).softmax(-1) for row in (start_logits, end_logits))
            no_answer[owner] = min(no_answer[owner], float(starts[0] * ends[0]))
            starts[0] = ends[0] = 0
            scores = (starts[:, None] * ends).triu().tril(min(max_answer_len, len(ends)) - 1).flatten()
            for score, place in zip(*scores.topk(min(len(scores), 2 * top_k + 10)), strict=True):
                if score > 0:
                    span = _characters(encoding, *divmod(int(place), len(ends)), align_to_words)
                    _add_answer(found[owner], examples[owner][1], *span, float(score))
        results = []
        for answers, score in zip((list(spans.values()) for spans in found), no_answer, strict=True):
            if handle_impossible_answer or not answers:
                answers.append({"score": score, "start": 0, "end": 0, "answer": ""})
            answers.sort(key=lambda answer: -answer["score"])
            results.append(answers[0] if top_k == 1 else answers[:top_k])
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
            overlap = min(stride, length // 2)
            overlap = overlap if overlap < room else room // 2
            costs.check_windows(context, length, max(1, room - overlap), "doc_stride")
            encoded = tokenizer(
                *texts, truncation="only_second", max_length=length, stride=overlap, return_overflowing_tokens=True
            )
            for index, encoding in enumerate(encoded.encodings):
                yield owner, encoding, {name: encoded[name][index] for name in tokenizer.model_input_names}

    def _logits(self, windows: Iterator[_Window]) -> Iterator[tuple[int, Any, torch.Tensor, torch.Tensor]]:
        while batch := list(itertools.islice(windows, _BATCH)):
            padded = self.tokenizer.pad([row for *_, row in batch], padding_side="right", return_tensors="pt")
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
    if len(questions) != len(contexts) or not all(isinstance(text, str) and text for text in (*questions, *contexts)):
        raise ValueError('each input needs a question and a context, as in {"question": "Who?", "context": "..."}')
    return list(zip(questions, contexts, strict=True))


def _characters(encoding: Any, first: int, last: int, whole_words: bool) -> tuple[int, int]:
    if whole_words:
        first_word, last_word = (encoding.word_to_chars(encoding.word_ids[token], 1) for token in (first, last))
        return first_word[0], last_word[1]
    return encoding.offsets[first][0], encoding.offsets[last][1]


def _add_answer(answers: dict[str, dict[str, Any]], context: str, start: int, end: int, score: float) -> None:
    """Spans that spell the same answer pool their scores."""
    text = context[start:end]
    answers.setdefault(text.lower(), {"score": 0.0, "start": start, "end": end, "answer": text})["score"] += score
