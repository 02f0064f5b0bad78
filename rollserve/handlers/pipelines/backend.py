"""Loads a task's pipeline, and gives it one way of being called: a list of inputs in, one result for each out."""

import functools
import pkgutil
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import PretrainedConfig
from transformers.pipelines import PIPELINE_REGISTRY

from rollserve import limits, payloads
from rollserve.engine.runners.pretrained import load_pretrained
from rollserve.errors import InvalidRequestError, StartupError
from rollserve.handlers import checkpoint, media
from rollserve.handlers.backend import LoadContext, PipelineBackend
from rollserve.handlers.pipelines import restored
from rollserve.handlers.pipelines.encoders import Embedder, Reranker
from rollserve.handlers.pipelines.tasks import EMBEDDING, GENERATION, RERANKING, SPEECH

_BATCH = 16
_PADDING_IS_HARMLESS = (
    "text-classification",
    "token-classification",
    "fill-mask",
    "zero-shot-classification",
    "image-classification",
    *GENERATION,
)
# These would have transformers download or run code, or start processes, at a client's word.
_FORBIDDEN = ("custom_generate", "trust_remote_code", "assistant_model", "generation_config", "num_workers")
_MULTIPLIERS = ("num_return_sequences", "num_beams")
_STOPS = ("stop", "stop_sequences", "stop_strings")
_LMI_ONLY = ("details", "stream", "output_formatter")


def check_task(task: str, context: LoadContext) -> None:
    settings = context.model.settings
    if "int8" in (settings.quantize, settings.dtype):
        field = "quantize" if settings.quantize == "int8" else "dtype"
        raise settings.refusal(
            field, "int8 needs the native runner, which serves rolling-batch generation. Remove this."
        )
    restored.register()
    if task not in (EMBEDDING, RERANKING):
        try:
            PIPELINE_REGISTRY.check_task(task)
        except KeyError:
            tasks = ", ".join(sorted([*PIPELINE_REGISTRY.supported_tasks, EMBEDDING, RERANKING]))
            raise settings.refusal("task", f"expected one of {tasks}.") from None


def check_model(task: str, model: checkpoint.Checkpoint) -> None:
    """That transformers has such a model for the task, and that a tokenizer which the task needs loads."""
    if task not in (EMBEDDING, RERANKING):
        _auto_class(task, model.config)
    if task in (EMBEDDING, RERANKING) or _pipeline_class(task)._load_tokenizer:
        _ = model.tokenizer


def load_pipeline(task: str, folder: Path, config: PretrainedConfig, context: LoadContext) -> PipelineBackend:
    settings = context.model.settings
    torch.set_num_threads(context.placement.num_threads)
    context.report(f"loading weights for {task}")
    load = functools.partial(
        load_pretrained,
        folder,
        config,
        num_gpus=len(context.placement.gpus),
        dtype=checkpoint.DTYPES.get(settings.dtype),
        trust_remote_code=settings.trust_remote_code,
    )
    pipeline: Any
    if task == EMBEDDING:
        model = load(auto_class=transformers.AutoModel, optional=("pooler.", "decoder."))
        pipeline = Embedder(
            folder, model, checkpoint.load_tokenizer(folder, context.model), normalize=settings.normalize
        )
    elif task == RERANKING:
        model = load(auto_class=transformers.AutoModelForSequenceClassification)
        pipeline = Reranker(folder, model, checkpoint.load_tokenizer(folder, context.model))
    else:
        model = load(auto_class=_auto_class(task, config), optional=("pooler.", "masked_spec_embed"))
        pipeline = _pipeline(task, folder, model, context)
    return PipelineBackend(task, pipeline, functools.partial(_predict, task, pipeline))


def _auto_class(task: str, config: PretrainedConfig) -> Any:
    candidates = PIPELINE_REGISTRY.check_task(task)[1]["pt"]
    suited = [
        kind
        for kind in candidates
        if type(config) in kind._model_mapping or kind.__name__ in getattr(config, "auto_map", {})
    ]
    if not suited:
        raise StartupError(f"transformers has no {task} model of type {config.model_type}. Check option.task.")
    return suited[0]


def _pipeline_class(task: str) -> Any:
    kind = PIPELINE_REGISTRY.check_task(task)[1]["impl"]
    return pkgutil.resolve_name(kind) if isinstance(kind, str) else kind


def _pipeline(task: str, folder: Path, model: Any, context: LoadContext) -> Any:
    kind = _pipeline_class(task)
    parts: dict[str, Any] = {
        name: str(folder) for name in ("image_processor", "processor") if getattr(kind, f"_load_{name}")
    }
    if kind._load_feature_extractor:
        parts["feature_extractor"] = transformers.AutoFeatureExtractor.from_pretrained(folder)
    if kind._load_tokenizer:
        tokenizer = parts["tokenizer"] = checkpoint.load_tokenizer(folder, context.model)
        if task == "text-generation":
            tokenizer.padding_side, tokenizer.pad_token = "left", tokenizer.pad_token or tokenizer.eos_token
    device = {} if len(context.placement.gpus) > 1 else {"device": model.device}
    return transformers.pipeline(
        task, model, trust_remote_code=context.model.settings.trust_remote_code, **parts, **device
    )


def _predict(task: str, pipeline: Any, inputs: list[Any], parameters: dict[str, Any]) -> list[Any]:
    options = {name: value for name, value in parameters.items() if name != "batch_size"}
    if options.get("top_k", 0) is None and task != "text-classification":  # only there does it mean every label
        del options["top_k"]
    if task in (EMBEDDING, RERANKING):
        return list(pipeline(inputs, **options))
    inputs = checked_inputs(inputs, options, pipeline)
    if wants_every_label(pipeline, options):
        return every_label(pipeline, inputs, options)
    if task in GENERATION:
        options = generation_options(options, pipeline.tokenizer)
        if "seed" in options or "max_length" in options:  # each means something else in a padded batch
            return [_generate_alone(pipeline, item, dict(options)) for item in inputs]

    can_pad = pipeline.tokenizer is None or pipeline.tokenizer.pad_token is not None
    is_batched = (task in _PADDING_IS_HARMLESS and can_pad) or (
        task == SPEECH and pipeline.model.config.is_encoder_decoder
    )
    try:
        results = pipeline(inputs, **options, **({"batch_size": min(len(inputs), _BATCH)} if is_batched else {}))
    except (RuntimeError, IndexError):
        _check_lengths(inputs, pipeline.tokenizer)
        raise
    if len(inputs) == 1 and task in ("fill-mask", "question-answering"):  # these unwrap a list of one
        results = [results]
    if len(results) != len(inputs):
        raise InvalidRequestError("Each input must be one example. For several, make inputs a list of them.")
    return [_unwrapped(result) for result in results] if task in GENERATION else list(results)


def checked_inputs(inputs: Any, parameters: dict[str, Any], pipeline: Any) -> Any:
    """A client's inputs, made safe to give to a transformers pipeline along with these parameters."""
    _check_parameters(parameters)
    top_k = parameters.get("top_k")
    if not isinstance(top_k, int | None):  # transformers would take it for 1
        raise InvalidRequestError("parameters.top_k must be a whole number, without quotes or a decimal point.")
    items, labels = inputs if isinstance(inputs, list) else [inputs], parameters.get("candidate_labels")
    num_labels = labels.count(",") + 1 if isinstance(labels, str) else len(labels) if isinstance(labels, list) else 1
    payloads.check_num_inputs(len(items) * max(1, num_labels))  # the model runs once for each label
    prepared = media.prepare(items, pipeline)
    return prepared if isinstance(inputs, list) else prepared[0]


def every_label(pipeline: Any, inputs: Any, parameters: dict[str, Any]) -> list[Any]:
    """What `return_all_scores` gave before transformers 5: for each input, every label in the order of their ids."""
    options = {name: value for name, value in parameters.items() if name != "return_all_scores"} | {"top_k": None}
    order = list(pipeline.model.config.id2label.values())
    results = pipeline(inputs if isinstance(inputs, list) else [inputs], **options)
    return [sorted(labels, key=lambda label: order.index(label["label"])) for labels in results]


def wants_every_label(pipeline: Any, parameters: dict[str, Any]) -> bool:
    return isinstance(pipeline, transformers.TextClassificationPipeline) and bool(parameters.get("return_all_scores"))


def _check_parameters(parameters: dict[str, Any]) -> None:
    nested = parameters.get("generate_kwargs") or {}
    if not isinstance(nested, dict):
        raise InvalidRequestError("parameters.generate_kwargs must be an object.")
    for name, value in (*parameters.items(), *nested.items()):
        if name in _FORBIDDEN:
            raise InvalidRequestError(f"parameters.{name} cannot be set by a request. Leave it out.")
        if name in _MULTIPLIERS and isinstance(value, int) and value > limits.MAX_CANDIDATES:
            raise InvalidRequestError(f"parameters.{name} is {value}, and the limit is {limits.MAX_CANDIDATES}.")
        stops = [] if name not in _STOPS else value if isinstance(value, list) else [value]
        if len(stops) > limits.MAX_STOPS or any(len(str(stop)) > limits.MAX_STOP_LENGTH for stop in stops):
            raise InvalidRequestError(
                f"parameters.{name} is over the limit of {limits.MAX_STOPS} strings of {limits.MAX_STOP_LENGTH} "
                "characters. Send fewer or shorter ones."
            )


def generation_options(parameters: dict[str, Any], tokenizer: Any) -> dict[str, Any]:
    """LMI's defaults and names, for transformers' `generate`."""
    _check_parameters(parameters)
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
            raise InvalidRequestError(
                f"An input has {count} tokens, and this model takes at most {tokenizer.model_max_length}. "
                'Shorten it, or send "parameters": {"truncation": true}.'
            )
