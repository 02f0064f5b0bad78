"""Loads a task's pipeline, and wraps it to take a list of inputs and return one result for each."""

import logging
import pkgutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import PretrainedConfig
from transformers.pipelines import PIPELINE_REGISTRY

from rollserve.bodies import media
from rollserve.engine.runners.pretrained import load_pretrained
from rollserve.errors import InvalidRequestError, StartupError
from rollserve.handlers.backend import LoadContext, PipelineBackend
from rollserve.handlers.checkpoint.files import DTYPES, Checkpoint
from rollserve.handlers.checkpoint.tasks import EMBEDDING, GENERATION, RERANKING, SPEECH
from rollserve.handlers.huggingface import costs, restored
from rollserve.handlers.huggingface.encoders import Embedder, Reranker, read_modules, stated_length
from rollserve.handlers.huggingface.parameters import check_parameters

logger = logging.getLogger(__name__)

_PROCESSORS = {
    "image_processor": "AutoImageProcessor",
    "processor": "AutoProcessor",
    "feature_extractor": "AutoFeatureExtractor",
}
_CLASSIFICATION = ("text-classification", "token-classification", "zero-shot-classification", "image-classification")
_PADDING_IS_HARMLESS = (*_CLASSIFICATION, *GENERATION, "fill-mask")
_LMI_ONLY = ("details", "stream", "output_formatter")


@dataclass(frozen=True)
class PipelinePlan:
    auto_class: Any
    optional_weights: tuple[str, ...]  # parts of the names of weights that the task does not use
    assemble: Callable[[Any], Any]  # makes the pipeline around the loaded model
    task: str
    config: PretrainedConfig
    context: LoadContext

    def load(self, folder: Path) -> PipelineBackend:
        settings, placement = self.context.model.settings, self.context.placement
        torch.set_num_threads(placement.num_threads)
        self.context.report(f"loading weights for {self.task}")
        model = load_pretrained(
            folder,
            self.config,
            num_gpus=len(placement.gpus),
            dtype=DTYPES.get(settings.dtype),
            trust_remote_code=settings.trust_remote_code,
            auto_class=self.auto_class,
            optional=self.optional_weights,
        )
        pipeline = self.assemble(model)
        logger.info("%s, in dynamic batches of up to %d", self.task, settings.batch_size)
        time_limit = partial(costs.time_limit, pipeline.model, settings.predict_timeout_s, self.context.report)
        return PipelineBackend(self.task, pipeline, partial(_predict, self.task, pipeline), time_limit)


def plan_pipeline(task: str, model: Checkpoint, context: LoadContext) -> PipelinePlan:
    """Loads every part of the pipeline but the model."""
    settings = context.model.settings
    plan = partial(PipelinePlan, task=task, config=model.config, context=context)
    if "int8" in (settings.quantize, settings.dtype):
        problem = "int8 needs the native runner, which serves rolling-batch generation. Remove this."
        raise settings.refusal("quantize" if settings.quantize == "int8" else "dtype", problem)
    if task in (EMBEDDING, RERANKING):
        model.check_tokenizer()
        parts = {"tokenizer": model.tokenizer, "max_length": stated_length(model.folder)}
        if task == RERANKING:
            return plan(transformers.AutoModelForSequenceClassification, (), partial(Reranker, **parts))
        embedder = partial(Embedder, **parts, modules=read_modules(model.folder), normalize=settings.normalize)
        return plan(transformers.AutoModel, ("pooler.", "decoder."), embedder)
    restored.register()
    try:
        kind = PIPELINE_REGISTRY.check_task(task)[1]["impl"]
    except KeyError:
        tasks = ", ".join(sorted([*PIPELINE_REGISTRY.supported_tasks, EMBEDDING, RERANKING]))
        raise settings.refusal("task", f"expected one of {tasks}.") from None
    context.notes.begin("runner")
    auto_class = _auto_class(task, model.config)
    context.notes.begin("model")
    trust = settings.trust_remote_code
    parts = _processors(pkgutil.resolve_name(kind) if isinstance(kind, str) else kind, task, model, trust)

    def assemble(loaded: Any) -> Any:
        device = {} if len(context.placement.gpus) > 1 else {"device": loaded.device}
        return transformers.pipeline(task, loaded, trust_remote_code=trust, **parts, **device)

    return plan(auto_class, ("pooler.", "masked_spec_embed"), assemble)


def _auto_class(task: str, config: PretrainedConfig) -> Any:
    for kind in PIPELINE_REGISTRY.check_task(task)[1]["pt"]:
        if type(config) in kind._model_mapping or kind.__name__ in getattr(config, "auto_map", {}):
            return kind
    raise StartupError(f"transformers has no {task} model of type {config.model_type}. Check option.task.")


def _processors(kind: Any, task: str, model: Checkpoint, trust: bool) -> dict[str, Any]:
    """The tokenizer and the processors that this class of pipeline requires."""
    parts: dict[str, Any] = {}
    for name, loader in _PROCESSORS.items():
        if getattr(kind, f"_load_{name}"):
            try:
                parts[name] = getattr(transformers, loader).from_pretrained(model.folder, trust_remote_code=trust)
            except (OSError, ValueError, ImportError) as error:
                raise StartupError(
                    f"{task} needs the model's {name.replace('_', ' ')}, which cannot be loaded: {error} "
                    "Save it beside the weights, with save_pretrained()."
                ) from error
    if kind._load_tokenizer:
        model.check_tokenizer()
        tokenizer = parts["tokenizer"] = model.tokenizer
        if task == "text-generation":
            tokenizer.padding_side, tokenizer.pad_token = "left", tokenizer.pad_token or tokenizer.eos_token
    return parts


def _predict(task: str, pipeline: Any, inputs: list[Any], parameters: dict[str, Any]) -> list[Any]:
    with checked_call(pipeline, inputs, parameters) as (inputs, options):
        if options.get("top_k", 0) is None and task != "text-classification":  # Only there does None mean all labels.
            del options["top_k"]
        if any(isinstance(item, int | float | None) for item in inputs):
            raise InvalidRequestError(f"An input is a number, a boolean or null, which {task} cannot read. Send text.")
        if task.startswith("zero-shot") and not options.get("candidate_labels", options.get("text_queries")):
            raise InvalidRequestError(
                'This task needs its labels, as in "parameters": {"candidate_labels": ["a", "b"]}.'
            )
        if task in (EMBEDDING, RERANKING):
            return list(pipeline(inputs, **options))
        if wants_every_label(pipeline, options):
            return every_label(pipeline, inputs, options)
        if task in GENERATION:
            options = generation_options(options, pipeline.tokenizer)
            if "seed" in options or "max_length" in options:  # A padded batch would change their effect.
                return [_generate_alone(pipeline, item, dict(options)) for item in inputs]
        return _predict_in_batches(task, pipeline, inputs, options)


def _predict_in_batches(task: str, pipeline: Any, inputs: list[Any], options: dict[str, Any]) -> list[Any]:
    can_pad = pipeline.tokenizer is None or pipeline.tokenizer.pad_token is not None
    is_seq2seq_speech = task == SPEECH and pipeline.model.config.is_encoder_decoder
    if (task in _PADDING_IS_HARMLESS and can_pad) or is_seq2seq_speech:
        options = options | {"batch_size": costs.batch_size(inputs, options, generates=pipeline.model.can_generate())}
    try:
        results = pipeline(inputs, **options)
    except (RuntimeError, IndexError):
        _check_lengths(inputs, pipeline.tokenizer)
        raise
    if len(inputs) == 1 and task in ("fill-mask", "question-answering"):  # These tasks unwrap a list of one.
        results = [results]
    if len(results) != len(inputs):
        raise InvalidRequestError("Each input must be one example. For several, make inputs a list of them.")
    return [_unwrapped(result) for result in results] if task in GENERATION else list(results)


@contextmanager
def checked_call(pipeline: Any, inputs: Any, parameters: Any) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Gives a client's inputs and parameters as the pipeline may take them, and limits the call in the block."""
    options = check_parameters(parameters, pipeline)
    items = inputs if isinstance(inputs, list) else [inputs]
    if not isinstance(pipeline, Embedder | Reranker):
        items = media.prepare(items, pipeline)
    costs.check_costs(items, options, pipeline.model, pipeline.tokenizer)
    lists_states = type(pipeline).__name__ == "FeatureExtractionPipeline"
    with costs.token_limits(pipeline.model, pipeline.tokenizer, options, lists_states=lists_states):
        yield items if isinstance(inputs, list) else items[0], options


def every_label(pipeline: Any, inputs: Any, parameters: dict[str, Any]) -> list[Any]:
    """Returns every label for each input, in id order, as `return_all_scores` did before transformers 5."""
    options = {name: value for name, value in parameters.items() if name != "return_all_scores"} | {"top_k": None}
    order = list(pipeline.model.config.id2label.values())
    results = pipeline(inputs if isinstance(inputs, list) else [inputs], **options)
    return [sorted(labels, key=lambda label: order.index(label["label"])) for labels in results]


def wants_every_label(pipeline: Any, parameters: dict[str, Any]) -> bool:
    return isinstance(pipeline, transformers.TextClassificationPipeline) and bool(parameters.get("return_all_scores"))


def generation_options(parameters: dict[str, Any], tokenizer: Any) -> dict[str, Any]:
    """Translates LMI's names and defaults for `generate`."""
    options = {name: value for name, value in parameters.items() if name not in _LMI_ONLY and value is not None}
    if stop := options.pop("stop_sequences", None) or options.pop("stop", None):
        options |= {"stop_strings": stop, "tokenizer": tokenizer}
    if options.get("temperature") == 0:
        options = {name: value for name, value in options.items() if name not in ("temperature", "top_p", "top_k")}
        options["do_sample"] = False
    options.setdefault("do_sample", any(name in options for name in ("temperature", "top_p", "top_k", "min_p")))
    if "max_length" not in options:
        options.setdefault("max_new_tokens", 30)
    return options


def _generate_alone(pipeline: Any, item: Any, options: dict[str, Any]) -> Any:
    with torch.random.fork_rng(enabled="seed" in options):
        if "seed" in options:
            torch.manual_seed(options.pop("seed"))
        return _unwrapped(pipeline(item, **options))


def _unwrapped(result: Any) -> Any:
    return result[0] if isinstance(result, list) and len(result) == 1 else result


def _check_lengths(inputs: list[Any], tokenizer: Any) -> None:
    """An input that is too long shows up as a mismatch of tensors, which tells the client nothing."""
    for text in (item for item in inputs if isinstance(item, str) and tokenizer):
        if (count := len(tokenizer.encode(text, verbose=False))) > tokenizer.model_max_length:
            raise costs.too_long(count, tokenizer.model_max_length)
