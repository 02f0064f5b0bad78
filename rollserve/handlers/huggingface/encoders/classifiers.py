"""transformers' two pipelines for classification, on the native runner.

The classes have the pipelines' names, by which parameters.py knows what a request may set.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

from tokenizers import Encoding

from rollserve.bodies import media
from rollserve.engine import vectors
from rollserve.engine.runners.native.encoder import NativeEncoder, Tokens
from rollserve.engine.weights.tensor import Floats
from rollserve.errors import InvalidRequestError
from rollserve.handlers.checkpoint.tasks import CLASSIFICATION, TAGGING
from rollserve.handlers.checkpoint.tokenizer.plain import PlainTokenizer
from rollserve.handlers.huggingface import costs
from rollserve.handlers.huggingface.encoders import entities
from rollserve.handlers.huggingface.encoders.models import TextModel
from rollserve.handlers.huggingface.inputs import check_examples, check_inputs
from rollserve.handlers.huggingface.parameters import check_parameters
from rollserve.handlers.steps import Steps, Work

Options = dict[str, Any]
# The texts to compute for one input, and the function that makes its result from their logits.
Prepared = tuple[list[Tokens], Callable[[list[Floats]], Any]]

_BATCH = 16
_FUNCTIONS = {"sigmoid": vectors.sigmoid, "softmax": vectors.softmax, "none": vectors.ACTIVATIONS["identity"]}
_FOR_THE_TOKENIZER = ("add_special_tokens", "split_special_tokens", "truncation", "max_length")


class _Pipeline(TextModel):
    task: str
    model: NativeEncoder
    tokenizer: PlainTokenizer

    def __init__(self, model: NativeEncoder, tokenizer: PlainTokenizer) -> None:
        self.model, self.tokenizer = model, tokenizer

    def each(self, inputs: list[Any], parameters: dict[str, Any]) -> Steps[list[Any]]:
        items, options = self._checked(inputs, parameters)
        check_examples(items, options)
        return (yield from self._predict(items, options))

    def _predict(self, items: list[Any], options: Options) -> Steps[list[Any]]:
        results: list[Any] = []
        for first in range(0, len(items), _BATCH):
            self._before_batch()
            batch = [self._prepare(item, options, i) for i, item in enumerate(items[first : first + _BATCH], first)]
            logits = iter((yield Work(self.model, [text for texts, _ in batch for text in texts])))
            for texts, finish in batch:
                results.append(finish([next(logits) for _ in texts]))
        return results

    def _prepare(self, item: Any, options: Options, index: int) -> Prepared:
        raise NotImplementedError

    def _checked(self, inputs: Any, parameters: Any) -> tuple[list[Any], Options]:
        options = check_parameters(parameters, self)
        items = check_inputs(media.prepare(inputs if isinstance(inputs, list) else [inputs], self), options, self)
        costs.check_costs(items, options, self.model, self.tokenizer)
        return items, options

    def _tokens(self, encoding: Encoding, wants_types: bool | None = None) -> Tokens:
        ids = encoding.ids
        costs.check_length(len(ids), self.model.max_length, self.model, self.tokenizer, type(self).__name__)
        has_types = "token_type_ids" in self.tokenizer.model_input_names if wants_types is None else wants_types
        self.model.check(text := Tokens(ids, encoding.type_ids if has_types else [0] * len(ids)))
        return text


class TextClassificationPipeline(_Pipeline):
    task = CLASSIFICATION

    def steps(self, inputs: Any, parameters: Any) -> Steps[Any]:
        items, options = self._checked(inputs, parameters)
        results = yield from self._predict(items, options)
        is_listed = isinstance(inputs, list) or (isinstance(inputs, str) and "top_k" not in options)
        return results if is_listed else results[0]

    def _prepare(self, item: Any, options: Options, index: int) -> Prepared:
        given = options | _fields_of(item)
        _refuse_unusual({"padding_side": self.tokenizer.padding_side} | given)
        arguments = {name: given[name] for name in _FOR_THE_TOKENIZER if name in given}
        if "max_length" in given and not given.get("padding"):
            arguments.setdefault("truncation", True)
        text = (given["text"], given["text_pair"]) if given.get("text_pair") else given["text"]
        try:
            (encoding,) = self.tokenizer.encodings([text], **arguments)
        except Exception as error:  # tokenizers has no narrower class.
            raise InvalidRequestError(
                f"An input cannot be read with these parameters ({error}). Change them."
            ) from error
        tokens = self._tokens(encoding, given.get("return_token_type_ids"))
        return [tokens], lambda logits: self._labels(logits[0], options)

    def _labels(self, logits: Floats, options: Options) -> Any:
        config = self.model.config
        is_independent = config.problem_type == "multi_label_classification" or config.num_labels == 1
        usual = "none" if config.problem_type == "regression" else "sigmoid" if is_independent else "softmax"
        scores = _FUNCTIONS[options.get("function_to_apply", usual)](logits).tolist()
        labels = [{"label": config.id2label[index], "score": score} for index, score in enumerate(scores)]
        if "top_k" in options:
            return sorted(labels, key=lambda label: -label["score"])[: options["top_k"]]
        return labels if options.get("return_all_scores") else max(labels, key=lambda label: label["score"])


def _fields_of(item: Any) -> Options:
    match item:
        case str():
            return {"text": item}
        case dict():
            return item
        case [[str(text), str(pair)]]:
            return {"text": text, "text_pair": pair}
    raise InvalidRequestError('An input must be a string, or a pair like {"text": "a", "text_pair": "b"}.')


def _refuse_unusual(given: Options) -> None:
    """Other padding changes no result, so none is added."""
    pads = given.get("padding") == "max_length" or (given.get("padding") and given.get("pad_to_multiple_of"))
    if pads and (given.get("padding_side") == "left" or given.get("return_attention_mask") is False):
        raise InvalidRequestError(
            "The model would read this padding as text. Leave it out, or serve with option.runner=torch."
        )
    if given.get("is_split_into_words"):
        raise InvalidRequestError("is_split_into_words is only for token classification. Leave it out.")


class TokenClassificationPipeline(_Pipeline):
    task = TAGGING

    def steps(self, inputs: Any, parameters: Any) -> Steps[Any]:
        results = yield from self._predict(*self._checked(inputs, parameters))
        return results if isinstance(inputs, list) else results[0]

    def _predict(self, items: list[Any], options: Options) -> Steps[list[Any]]:
        are_words = options.get("is_split_into_words") and not isinstance(items[0], list)
        return super()._predict([items] if are_words else items, options)

    def _prepare(self, item: Any, options: Options, index: int) -> Prepared:
        is_split, stride = options.get("is_split_into_words", False), options.get("stride")
        strategy, delimiter = options.get("aggregation_strategy", "").lower(), options.get("delimiter", " ")
        words = item if isinstance(item, list) else None
        if is_split != (words is not None) or not all(isinstance(each, str) for each in (item if is_split else [item])):
            raise InvalidRequestError("An input must be a string, or a list of words with is_split_into_words.")
        if stride is not None and strategy == "none":
            raise InvalidRequestError("stride needs the entities to be grouped. Choose an aggregation_strategy.")
        (whole,) = self.tokenizer.encodings(
            [item], truncation=True, stride=stride or 0, is_split_into_words=is_split, with_offsets=True
        )
        windows = [whole] if stride is None else [whole, *whole.overflowing]
        text = delimiter.join(item) if is_split else item
        spans = [_spans(each, words, delimiter, options, index) for each in windows]

        def finish(logits: list[Floats]) -> list[dict[str, Any]]:
            tagger = entities.Tagger(self.tokenizer, self.model.config.id2label, strategy or "none")
            parts = zip(windows, spans, map(vectors.softmax, logits), strict=True)
            found = [entity for part in parts for entity in tagger.find(text, *part)]
            ignored = options.get("ignore_labels", ["O"])
            found = [entity for entity in found if entity.get("entity", entity.get("entity_group")) not in ignored]
            return entities.without_overlaps(found) if len(windows) > 1 else found

        return list(map(self._tokens, windows)), finish


def _spans(
    encoding: Encoding, words: list[str] | None, delimiter: str, options: Options, index: int
) -> list[Sequence[int]]:
    """Where each token is in the text, or in the words once they are joined."""
    spans = encoding.offsets
    if given := options.get("offset_mapping"):
        spans = given[min(index, len(given) - 1)]
        if not all(encoding.special_tokens_mask[len(spans) :]):
            raise InvalidRequestError("offset_mapping must have a start and an end for each token. Leave it out.")
    if words is None:
        return list(spans)
    starts = [0, *accumulate(len(word) + len(delimiter) for word in words)]
    shifts = (0 if word is None else starts[word] for word in encoding.word_ids)
    return [(start + shift, end + shift) for (start, end), shift in zip(spans, shifts, strict=False)]


PIPELINES = {each.task: each for each in (TextClassificationPipeline, TokenClassificationPipeline)}
