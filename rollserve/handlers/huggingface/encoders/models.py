"""The embedder, the ranker and the classifier: their inputs, their parameters and their batches."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch

from rollserve import limits
from rollserve.errors import InvalidRequestError
from rollserve.handlers.huggingface import costs
from rollserve.handlers.huggingface.encoders.chains import Computer
from rollserve.handlers.huggingface.encoders.tokens import Reading, Row
from rollserve.handlers.huggingface.parameters import check_parameters

_BATCH = 32
_CLASSES_IN_A_REPLY = 5

Activation = Callable[[torch.Tensor], torch.Tensor]


@dataclass
class Encoder:
    computer: Computer
    default: Reading
    prompts: Mapping[str, str]

    def __post_init__(self) -> None:
        self.model, self.tokenizer = self.computer.model, self.computer.tokenizer
        self._before_batch: Callable[[], None] = lambda: None

    def __call__(self, inputs: Any, /, **parameters: Any) -> list[Any]:
        """Returns one result for each input, or for the only one."""
        options = self._options(parameters)
        rows, reading = list(map(self._row, inputs if isinstance(inputs, list) else [inputs])), self._reading(options)
        order, results = list[int](), []
        for batch in _batches(rows, reading):
            self._before_batch()
            order += batch
            with torch.inference_mode():
                results.append(self.computer.compute([rows[index] for index in batch], reading))
            costs.check_reply_numbers(len(rows) * results[-1].shape[1])
        return self._finish(torch.cat(results)[torch.tensor(order).argsort()], options) if rows else []

    def count_tokens(self, texts: list[Any], parameters: dict[str, Any]) -> int:
        rows, reading = list(map(self._row, texts)), self._reading(self._options(parameters))
        batches = ([rows[index] for index in batch] for batch in _batches(rows, reading))
        return sum(self.computer.count_tokens(batch, reading) for batch in batches)

    def facts(self) -> dict[str, Any]:
        """The fields of TEI's /info."""
        dtype = str(getattr(self.model, "dtype", torch.float32)).removeprefix("torch.")
        sizes = {"max_input_length": self.computer.max_length, "max_client_batch_size": limits.MAX_EMBEDDING_INPUTS}
        truncates = self.default.truncation != "do_not_truncate"
        return {"model_dtype": dtype, "model_type": self._model_type(), "auto_truncate": truncates, **sizes}

    def _model_type(self) -> dict[str, Any]:
        labels = getattr(getattr(self.model, "config", None), "id2label", None) or {0: "LABEL_0"}
        names = {"id2label": {str(i): labels[i] for i in labels}, "label2id": {labels[i]: i for i in labels}}
        return {type(self).__name__.lower(): names}

    @contextmanager
    def time_limit(self, seconds: float, report: Callable[[str], None]) -> Iterator[None]:
        unlimited, self._before_batch = self._before_batch, costs.deadline(seconds, report)
        try:
            yield
        finally:
            self._before_batch = unlimited

    def _row(self, item: Any) -> Row:
        if not isinstance(item, str):
            raise InvalidRequestError("inputs must be a string or a list of strings.")
        return (item,)

    def _finish(self, outputs: torch.Tensor, options: dict[str, Any]) -> list[Any]:
        raise NotImplementedError

    def _options(self, parameters: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in check_parameters(parameters, self).items() if value is not None}

    def _reading(self, options: dict[str, Any]) -> Reading:
        name, default = options.get("prompt_name"), self.default
        if name is not None and name not in self.prompts:
            raise InvalidRequestError(f"prompt_name must be one of this model's: {', '.join(self.prompts) or 'none'}.")
        truncation = default.truncation
        if options.get("truncate") is False:
            truncation = "do_not_truncate"
        elif truncation == "do_not_truncate" and options.get("truncate", "max_length" in options):
            truncation = "longest_first"
        return replace(
            default,
            prompt=options.get("prompt", default.prompt if name is None else self.prompts[name]),
            task=options.get("task"),
            max_length=options.get("max_length"),
            truncation=truncation,
            truncation_side=options.get("truncation_direction", "").lower() or None,
            special_tokens=options.get("add_special_tokens", default.special_tokens),
        )


@dataclass
class Embedder(Encoder):
    normalize: bool
    dimensions: int | None

    def _model_type(self) -> dict[str, Any]:
        return {"embedding": {"pooling": self.computer.pooling}}

    def decode(self, ids: list[int], parameters: dict[str, Any]) -> str:
        return self.computer.decode(ids, self._reading(self._options(parameters)))

    def _finish(self, outputs: torch.Tensor, options: dict[str, Any]) -> list[Any]:
        if (size := options.get("dimensions", 0)) > outputs.shape[1]:
            raise InvalidRequestError(f"dimensions is {size}, and this model's vectors have {outputs.shape[1]}.")
        vectors = outputs[:, : size or self.dimensions]
        return (
            torch.nn.functional.normalize(vectors) if options.get("normalize", self.normalize) else vectors
        ).tolist()


@dataclass
class Reranker(Encoder):
    activation: Activation
    sigmoid: bool  # whether the activation applies

    def beginning_of(self, text: str, num_tokens: int) -> str:
        text = text[: limits.MAX_INPUT_LENGTH]
        spans = self.tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        ).offset_mapping
        return text[: spans[num_tokens - 1][1]] if len(spans) > num_tokens else text

    def _row(self, item: Any) -> Row:
        if isinstance(item, dict):
            item = [item.get("text", item.get("key")), item.get("text_pair", item.get("value"))]
        if not (isinstance(item, list | tuple) and len(item) == 2 and all(isinstance(text, str) for text in item)):
            raise InvalidRequestError(
                'Send {"query": "q", "texts": ["a", "b"]}, or pairs like {"text": "q", "text_pair": "a"}.'
            )
        return tuple(item)

    def _finish(self, outputs: torch.Tensor, options: dict[str, Any]) -> list[Any]:
        is_raw = options.get("raw_scores") or not options.get("sigmoid", self.sigmoid)
        return (outputs if is_raw else self.activation(outputs)).tolist()


@dataclass
class Classifier(Encoder):
    """Answers as DJL's JVM engines do. On the Python engine, transformers' pipeline classifies."""

    labels: Mapping[str, str]  # config.json's id2label
    is_multi_label: bool

    def _finish(self, outputs: torch.Tensor, options: dict[str, Any]) -> list[Any]:
        scores = outputs.sigmoid() if self.is_multi_label or outputs.shape[1] == 1 else outputs.softmax(1)
        best = scores.topk(min(_CLASSES_IN_A_REPLY, scores.shape[1]))
        return [
            [
                {"className": self.labels.get(str(label), f"LABEL_{label}"), "probability": score}
                for score, label in zip(*row, strict=True)
            ]
            for row in zip(best.values.tolist(), best.indices.tolist(), strict=True)
        ]


def _batches(rows: list[Row], reading: Reading) -> Iterator[list[int]]:
    """Groups the indices of texts of similar length, which avoids most padding. Long texts make a batch smaller."""
    lengths = [len(reading.prompt) + sum(map(len, row)) for row in rows]
    if (longest := max(lengths, default=0)) > limits.MAX_INPUT_LENGTH:
        raise InvalidRequestError(
            f"An input has {longest} characters, and the limit is {limits.MAX_INPUT_LENGTH}. Split the text."
        )
    batch: list[int] = []
    for index in sorted(range(len(rows)), key=lengths.__getitem__):
        if len(batch) == _BATCH or (batch and (len(batch) + 1) * lengths[index] > costs.BATCH_CHARACTERS):
            yield batch
            batch = []
        batch.append(index)
    if batch:
        yield batch
