"""The embedder, the ranker and the classifier: their inputs, their parameters and their batches."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rollserve import limits
from rollserve.engine import vectors
from rollserve.engine.weights.tensor import Floats
from rollserve.errors import InvalidRequestError
from rollserve.handlers.huggingface import costs
from rollserve.handlers.huggingface.encoders.chains import Computer, Result
from rollserve.handlers.huggingface.encoders.tokens import Reading, Row
from rollserve.handlers.huggingface.parameters import check_parameters
from rollserve.handlers.steps import Steps, run

_BATCH = 32
_CLASSES_IN_A_REPLY = 5


class TextModel:
    """A model whose predictions yield their work."""

    model: Any
    tokenizer: Any
    step_tokens = 0  # Unless it is 0, requests may share steps of about this size.
    _check_time: Callable[[], None] | None = None

    def __call__(self, inputs: Any, /, **parameters: Any) -> Any:
        return run(self.steps(inputs, parameters))

    def steps(self, inputs: Any, parameters: Any) -> Steps[Any]:
        """Answers as the model's class does in its own library."""
        raise NotImplementedError

    def each(self, inputs: list[Any], parameters: dict[str, Any]) -> Steps[list[Any]]:
        """Returns for each input the result that it gets alone."""
        return self.steps(inputs, parameters)

    def facts(self) -> dict[str, Any]:
        """The fields of TEI's /info."""
        return {}

    @contextmanager
    def time_limit(self, seconds: float, report: Callable[[str], None]) -> Iterator[None]:
        outer, self._check_time = self._check_time, costs.deadline(seconds, report)
        try:
            yield
        finally:
            self._check_time = outer

    def _before_batch(self) -> None:
        if self._check_time:
            self._check_time()


@dataclass
class Encoder(TextModel):
    computer: Computer
    default: Reading
    prompts: Mapping[str, str]

    def __post_init__(self) -> None:
        self.model, self.tokenizer = self.computer.model, self.computer.tokenizer

    def steps(self, inputs: Any, parameters: Any) -> Steps[list[Any]]:
        """Returns one result for each input, or for the only one."""
        results = yield from self.results(inputs if isinstance(inputs, list) else [inputs], parameters)
        return [self._written(result.values) for result in results]

    def results(self, inputs: list[Any], parameters: Any) -> Steps[list[Result]]:
        options = self._options(parameters)
        rows, reading = list(map(self._row, inputs)), self._reading(options)
        results: dict[int, Result] = {}
        for batch in _batches(rows, reading):
            self._before_batch()
            computed = yield from self.computer.compute([rows[index] for index in batch], reading)
            costs.check_reply_numbers(len(rows) * len(computed[0].values))
            for index, (values, num_tokens) in zip(batch, computed, strict=True):
                results[index] = Result(self._finish(values, options), num_tokens)
        return [results[index] for index in range(len(rows))]

    def facts(self) -> dict[str, Any]:
        dtype = str(getattr(self.model, "dtype", "float32")).removeprefix("torch.")
        sizes = {"max_input_length": self.computer.max_length, "max_client_batch_size": limits.MAX_EMBEDDING_INPUTS}
        truncates = self.default.truncation != "do_not_truncate"
        return {"model_dtype": dtype, "model_type": self._model_type(), "auto_truncate": truncates, **sizes}

    def _model_type(self) -> dict[str, Any]:
        labels = getattr(getattr(self.model, "config", None), "id2label", None) or {0: "LABEL_0"}
        names = {"id2label": {str(i): labels[i] for i in labels}, "label2id": {labels[i]: i for i in labels}}
        return {type(self).__name__.lower(): names}

    def _row(self, item: Any) -> Row:
        if not isinstance(item, str):
            raise InvalidRequestError("inputs must be a string or a list of strings.")
        return (item,)

    def _finish(self, outputs: Floats, options: dict[str, Any]) -> Floats:
        raise NotImplementedError

    def _written(self, values: Floats) -> Any:
        return values.tolist()

    def _options(self, parameters: dict[str, Any]) -> dict[str, Any]:
        if parameters == {}:
            return {}
        return {name: value for name, value in check_parameters(parameters, self).items() if value is not None}

    def _reading(self, options: dict[str, Any]) -> Reading:
        if not options:
            return self.default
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

    def _finish(self, outputs: Floats, options: dict[str, Any]) -> Floats:
        if (size := options.get("dimensions", 0)) > len(outputs):
            raise InvalidRequestError(f"dimensions is {size}, and this model's vectors have {len(outputs)}.")
        kept = outputs[: size or self.dimensions]
        return vectors.normalize(kept) if options.get("normalize", self.normalize) else kept


@dataclass
class Reranker(Encoder):
    activation: vectors.Function
    sigmoid: bool  # whether the activation applies

    def beginning_of(self, text: str, num_tokens: int) -> str:
        text = text[: limits.MAX_INPUT_LENGTH]
        spans = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)[
            "offset_mapping"
        ]
        return text[: spans[num_tokens - 1][1]] if len(spans) > num_tokens else text

    def _row(self, item: Any) -> Row:
        if isinstance(item, dict):
            item = [item.get("text", item.get("key")), item.get("text_pair", item.get("value"))]
        if not (isinstance(item, list | tuple) and len(item) == 2 and all(isinstance(text, str) for text in item)):
            raise InvalidRequestError(
                'Send {"query": "q", "texts": ["a", "b"]}, or pairs like {"text": "q", "text_pair": "a"}.'
            )
        return tuple(item)

    def _finish(self, outputs: Floats, options: dict[str, Any]) -> Floats:
        is_raw = options.get("raw_scores") or not options.get("sigmoid", self.sigmoid)
        return outputs if is_raw else self.activation(outputs)


@dataclass
class Classifier(Encoder):
    """Answers as DJL's JVM engines do. On the Python engine, transformers' pipeline classifies."""

    labels: Mapping[str, str]  # config.json's id2label
    is_multi_label: bool

    def _finish(self, outputs: Floats, options: dict[str, Any]) -> Floats:
        return (vectors.sigmoid if self.is_multi_label or len(outputs) == 1 else vectors.softmax)(outputs)

    def _written(self, values: Floats) -> Any:
        return [
            {"className": self.labels.get(str(label), f"LABEL_{label}"), "probability": float(values[label])}
            for label in np.argsort(-values, kind="stable")[:_CLASSES_IN_A_REPLY]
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
