"""Refuses the inputs that a pipeline would misread, or would fail on without saying why."""

from typing import Any

from rollserve.errors import InvalidRequestError
from rollserve.handlers.huggingface import costs
from rollserve.handlers.huggingface.parameters import check_parameters, kind_of

_TAKE_ONLY_TEXT = ("FillMaskPipeline", "ZeroShotClassificationPipeline")  # Of a list, they would read the first text.
_SIDES = ("text", "text_pair")


def check_inputs(inputs: list[Any], options: dict[str, Any], pipeline: Any) -> list[Any]:
    """Returns the inputs to call the pipeline with. A user's own class of pipeline may take anything."""
    if not (kind := kind_of(pipeline)):
        return inputs
    if not inputs:
        raise InvalidRequestError('inputs is empty. Send, say, {"inputs": "Hi"}.')
    if any(isinstance(item, int | float | None) for item in inputs):
        raise InvalidRequestError(
            f"An input is a number, a boolean or null, which {pipeline.task} cannot read. Send text."
        )
    if kind in _TAKE_ONLY_TEXT and not all(isinstance(item, str) for item in inputs):
        raise InvalidRequestError(f"For {pipeline.task}, inputs must be a string or a list of strings.")
    has_labels = options.get("candidate_labels") or all(isinstance(item, dict) for item in inputs)
    if kind.startswith("ZeroShot") and not has_labels:
        raise InvalidRequestError('This task needs its labels, as in "parameters": {"candidate_labels": ["a", "b"]}.')
    if kind == "TextClassificationPipeline":
        return [_pair(item, pipeline) if isinstance(item, dict) else item for item in inputs]
    return inputs


def check_examples(inputs: list[Any], options: dict[str, Any]) -> None:
    """For inputs of which each gets a result of its own."""
    if len(inputs) > 1 and any(_is_part_of_an_example(item, options) for item in inputs):
        raise not_one_example()


def _is_part_of_an_example(item: Any, options: dict[str, Any]) -> bool:
    """transformers reads a list of messages, or of words, as a single input."""
    is_message = isinstance(item, dict) and "role" in item
    return is_message or (isinstance(item, str) and bool(options.get("is_split_into_words")))


def not_one_example() -> InvalidRequestError:
    return InvalidRequestError("Each input must be one whole example. Make inputs a list with one entry for each.")


def _pair(item: dict[str, Any], pipeline: Any) -> dict[str, Any]:
    """The pipeline hands every field to the tokenizer, so the other fields are parameters too."""
    if not (isinstance(item.get("text"), str) and isinstance(item.get("text_pair"), str | None)):
        raise InvalidRequestError('An input must be a string, or a pair like {"text": "a", "text_pair": "b"}.')
    options = check_parameters({name: value for name, value in item.items() if name not in _SIDES}, pipeline)
    costs.check_costs([], options, pipeline.model, pipeline.tokenizer)
    return options | {name: item[name] for name in _SIDES if name in item}
