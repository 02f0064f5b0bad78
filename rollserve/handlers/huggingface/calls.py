"""Calls a pipeline for a client: as transformers would answer, or with one result for each of a list of inputs."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import transformers

from rollserve import limits
from rollserve.bodies import media
from rollserve.errors import InvalidRequestError
from rollserve.handlers.checkpoint.tasks import GENERATION
from rollserve.handlers.huggingface import costs, generating, padding
from rollserve.handlers.huggingface.inputs import check_examples, check_inputs, not_one_example
from rollserve.handlers.huggingface.parameters import GENERATE_NAMES, check_parameters, kind_of

_SPEECH = "AutomaticSpeechRecognitionPipeline"
_IMAGE_AND_TEXT = ("ImageTextToTextPipeline", "AnyToAnyPipeline")
_GENERATE_TEXT = ("TextGenerationPipeline", "Text2TextGenerationPipeline", "TextToText")
# These do not answer a list of one input with a list of one result.
_TAKE_ONE_UNLISTED = (
    *("FillMaskPipeline", "QuestionAnswering", "QuestionAnsweringPipeline", "TableQuestionAnsweringPipeline"),
    *("ZeroShotObjectDetectionPipeline", *_IMAGE_AND_TEXT),
)
_CHUNK_S = 30  # of a sound that is too long for one pass


def call_pipeline(pipeline: Any, inputs: Any, parameters: Any) -> Any:
    """What `pipeline(inputs, **parameters)` returns, within the limits on a request."""
    with checked_call(pipeline, inputs, parameters) as (inputs, options):
        return _call(pipeline, inputs, options)


def predict(pipeline: Any, inputs: list[Any], parameters: dict[str, Any], *, can_batch: bool) -> list[Any]:
    """Returns for each input the result that it gets alone. The inputs may come from several requests."""
    with checked_call(pipeline, inputs, parameters) as (inputs, options):
        check_examples(inputs, options)
        has_lmi_shape = pipeline.task in GENERATION and kind_of(pipeline) in _GENERATE_TEXT
        if has_lmi_shape:
            options = generating.with_lmi_defaults(options, pipeline.model)
        size = _batch_size(pipeline, inputs, options) if can_batch else 1
        batches = (inputs[first : first + size] for first in range(0, len(inputs), size))
        results = [result for batch in batches for result in _call_batch(pipeline, batch, options)]
    return list(map(_unwrapped, results)) if has_lmi_shape else results


@contextmanager
def checked_call(pipeline: Any, inputs: Any, parameters: Any) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Gives a client's inputs and parameters as the pipeline may take them, and limits the call in the block."""
    options = check_parameters(parameters, pipeline)
    items = inputs if isinstance(inputs, list) else [inputs]
    if hasattr(pipeline, "task"):  # An embedder or a ranker checks its own inputs.
        items = check_inputs(media.prepare(items, pipeline), options, pipeline)
    costs.check_costs(items, options, pipeline.model, pipeline.tokenizer)
    with costs.token_limits(pipeline.model, pipeline.tokenizer, options, kind=kind_of(pipeline)):
        yield items if isinstance(inputs, list) else items[0], options


def _batch_size(pipeline: Any, inputs: list[Any], options: dict[str, Any]) -> int:
    generates = pipeline.model.can_generate()
    is_empty = generates and any(isinstance(item, str) and not item for item in inputs)  # It would be only padding.
    if is_empty or not padding.suits(pipeline.model, generating.flattened(options)):
        return 1
    return costs.batch_size(inputs, options, generates=generates)


def _call_batch(pipeline: Any, batch: list[Any], options: dict[str, Any]) -> list[Any]:
    if len(batch) > 1:
        try:
            return list(_call(pipeline, batch, options | {"batch_size": len(batch)}))
        except (ValueError, RuntimeError, IndexError):
            # Images may differ in size, or BART's texts in their end tokens.
            return [result for item in batch for result in _call_batch(pipeline, [item], options)]
    if kind_of(pipeline) in _TAKE_ONE_UNLISTED:
        return [_call(pipeline, batch[0], options)]
    if len(results := list(_call(pipeline, batch, options))) != 1:
        raise not_one_example()
    return results


def _call(pipeline: Any, inputs: Any, options: dict[str, Any]) -> Any:
    kind = kind_of(pipeline)
    if kind == _SPEECH:
        return _transcribe(pipeline, inputs, options)
    if kind in (*_GENERATE_TEXT, *_IMAGE_AND_TEXT, "ImageToText", "ImageToTextPipeline"):
        return _generate(pipeline, inputs, options)
    is_classifier = isinstance(pipeline, transformers.TextClassificationPipeline)
    if is_classifier and options.get("return_all_scores") and "top_k" not in options:
        return _every_label(pipeline, inputs, options)
    return pipeline(inputs, **options)


def _every_label(pipeline: Any, inputs: Any, parameters: dict[str, Any]) -> list[Any]:
    """Returns every label in the order of their ids, as `return_all_scores` did before transformers 5."""
    options = {name: value for name, value in parameters.items() if name != "return_all_scores"} | {"top_k": None}
    order = list(pipeline.model.config.id2label.values())
    results = pipeline(inputs if isinstance(inputs, list) else [inputs], **options)
    ordered = [sorted(labels, key=lambda label: order.index(label["label"])) for labels in results]
    return ordered[0] if isinstance(inputs, dict) else ordered


def _generate(pipeline: Any, inputs: Any, parameters: dict[str, Any]) -> Any:
    options = generating.translated(parameters, pipeline.tokenizer)
    seed = options.pop("seed", None)
    if kind_of(pipeline) not in _GENERATE_TEXT:  # The others would hand these arguments to the image's processor.
        options["generate_kwargs"] = {
            name: options.pop(name) for name in options.keys() & {*GENERATE_NAMES, "tokenizer"}
        }
    with generating.seeded(seed), generating.explained():
        return pipeline(inputs, **options)


def _transcribe(pipeline: Any, sounds: Any, parameters: dict[str, Any]) -> Any:
    """A body that is a sound carries no parameters, so a long sound must not need any."""
    options, is_whisper = generating.flattened(parameters), pipeline.type == "seq2seq_whisper"
    extractor = pipeline.feature_extractor
    most_s = (extractor.n_samples if is_whisper else limits.MAX_WHOLE_SAMPLES) / extractor.sampling_rate
    if options.get("chunk_length_s", 0) > most_s:
        raise InvalidRequestError(f"This model hears {most_s:.0f} seconds at a time. Lower parameters.chunk_length_s.")
    if not options.get("return_timestamps"):
        options.pop("return_timestamps", None)  # A CTC model refuses even false.
    listed = sounds if isinstance(sounds, list) else [sounds]
    if options.get("chunk_length_s") or all(_duration_s(sound, extractor) <= most_s for sound in listed):
        return pipeline(sounds, **options)
    if isinstance(sounds, list):
        return [_transcribe(pipeline, sound, parameters) for sound in sounds]
    if not is_whisper:
        return pipeline(sounds, **options | {"chunk_length_s": _CHUNK_S})
    # Whisper moves on through a long sound by the timestamps that it predicts.
    result = pipeline(sounds, **{"return_timestamps": True} | options)
    return result if options.get("return_timestamps") or options.get("return_language") else {"text": result["text"]}


def _duration_s(sound: Any, extractor: Any) -> float:
    """An input_fn may give the samples together with their rate."""
    if isinstance(sound, dict):
        return float(sound["raw" if "raw" in sound else "array"].shape[-1] / sound["sampling_rate"])
    return float(sound.shape[-1] / extractor.sampling_rate)


def _unwrapped(result: Any) -> Any:
    return result[0] if isinstance(result, list) and len(result) == 1 else result
