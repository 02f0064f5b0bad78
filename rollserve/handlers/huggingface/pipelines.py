"""Plans and loads a task's pipeline."""

import logging
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import transformers
from transformers import PretrainedConfig
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.pipelines import PIPELINE_REGISTRY

from rollserve.engine.runners.pretrained import load_pretrained
from rollserve.engine.weights.files import Weights
from rollserve.errors import StartupError
from rollserve.handlers.backend import LoadContext, PipelineBackend
from rollserve.handlers.checkpoint.files import Checkpoint
from rollserve.handlers.checkpoint.tasks import EMBEDDING, RERANKING
from rollserve.handlers.huggingface import calls, costs, padding, restored
from rollserve.handlers.huggingface.parameters import kind_of
from rollserve.handlers.steps import at_once

logger = logging.getLogger(__name__)

_PROCESSORS = {
    "image_processor": "AutoImageProcessor",
    "processor": "AutoProcessor",
    "feature_extractor": "AutoFeatureExtractor",
}
_BATCH_TEXTS = (
    *("TextClassificationPipeline", "TokenClassificationPipeline", "ZeroShotClassificationPipeline"),
    *("FillMaskPipeline", "TextGenerationPipeline", "TextToText", "Text2TextGenerationPipeline"),
)


@dataclass(frozen=True)
class PipelinePlan:
    auto_class: Any
    optional_weights: tuple[str, ...]  # parts of the names of weights that the task does not use
    assemble: Callable[[Any], Any]  # makes the pipeline around the loaded model
    task: str
    config: PretrainedConfig
    context: LoadContext

    def load(self, weights: Weights, bitsandbytes_bits: int) -> PipelineBackend:
        settings, placement = self.context.model.settings, self.context.placement
        torch.set_num_threads(placement.num_threads)
        self.context.report(f"loading weights for {self.task}")
        model = load_pretrained(
            self.config,
            weights,
            num_gpus=len(placement.gpus),
            dtype=settings.dtype,
            trust_remote_code=settings.trust_remote_code,
            auto_class=self.auto_class,
            optional=self.optional_weights,
            bitsandbytes_bits=bitsandbytes_bits,
        )
        pipeline = self.assemble(model)
        logger.info("%s, in dynamic batches of up to %d", self.task, settings.batch_size)
        time_limit = partial(costs.time_limit, pipeline.model, settings.predict_timeout_s, self.context.report)
        return PipelineBackend(self.task, pipeline, at_once(_predictor(self.task, pipeline)), time_limit)


def plan_pipeline(task: str, model: Checkpoint, context: LoadContext) -> PipelinePlan:
    """Loads every part of the pipeline but the model."""
    settings = context.model.settings
    plan = partial(PipelinePlan, task=task, config=model.config, context=context)
    kind, auto_classes = _classes(task, model, context)
    context.notes.begin("runner")
    auto_class = _auto_class(task, auto_classes, model.config)
    context.notes.begin("model")
    trust = settings.trust_remote_code
    parts = _processors(kind, task, model, trust)

    def assemble(loaded: Any) -> Any:
        if task == "image-feature-extraction" and not any(
            "pooler." in name for name in model.weights.tensors or ["pooler."]
        ):
            _remove_random_pooler(loaded)
        device = (
            {}
            if len(context.placement.gpus) > 1 or getattr(loaded, "hf_device_map", None)
            else {"device": loaded.device}
        )
        return transformers.pipeline(task, loaded, pipeline_class=kind, trust_remote_code=trust, **parts, **device)

    reads_pooler = auto_class is transformers.AutoModelForSequenceClassification
    return plan(auto_class, ("masked_spec_embed",) if reads_pooler else ("pooler.", "masked_spec_embed"), assemble)


def _classes(task: str, model: Checkpoint, context: LoadContext) -> tuple[Any, list[Any]]:
    """The class of the task's pipeline, and the classes that may load its model."""
    settings, own = context.model.settings, getattr(model.config, "custom_pipelines", None) or {}
    if task in own:
        if not settings.trust_remote_code:
            raise StartupError(
                f"{model.name} comes with a {task} pipeline of its own: read its code, and set "
                "option.trust_remote_code=true."
            )
        names = [own[task]["pt"]] if isinstance(own[task]["pt"], str) else own[task]["pt"]
        kind = get_class_from_dynamic_module(own[task]["impl"], model.folder)
        return kind, [getattr(transformers, name) for name in names]
    restored.register()
    try:
        entry = PIPELINE_REGISTRY.check_task(task)[1]
    except KeyError:
        tasks = ", ".join(sorted([*PIPELINE_REGISTRY.supported_tasks, *own, EMBEDDING, RERANKING]))
        raise settings.refusal("task", f"expected one of {tasks}.") from None
    return pkgutil.resolve_name(entry["impl"]) if isinstance(entry["impl"], str) else entry["impl"], entry["pt"]


def _auto_class(task: str, candidates: list[Any], config: PretrainedConfig) -> Any:
    for kind in candidates:
        if type(config) in kind._model_mapping or kind.__name__ in getattr(config, "auto_map", {}):
            return kind
    raise StartupError(f"transformers has no {task} model of type {config.model_type}. Check option.task.")


def _processors(kind: Any, task: str, model: Checkpoint, trust: bool) -> dict[str, Any]:
    """The tokenizer and the processors for this class of pipeline. transformers looks for the optional ones itself."""
    optional = (name for name in ("tokenizer", *_PROCESSORS) if getattr(kind, f"_load_{name}") is None)
    parts: dict[str, Any] = dict.fromkeys(optional, str(model.folder))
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


def _remove_random_pooler(model: Any) -> None:
    """A classifier's checkpoint has no weights for it. Without the layer, the pipeline refuses `pool`."""
    if any(name.startswith("pooler.") for name, _ in model.named_parameters()):
        model.pooler = None


def _predictor(task: str, pipeline: Any) -> Callable[[list[Any], dict[str, Any]], list[Any]]:
    if (kind := kind_of(pipeline)) in _BATCH_TEXTS:
        can_batch = padding.is_harmless(pipeline.model, pipeline.tokenizer)
        if not can_batch:
            logger.info("padding would change this model's results, so it computes one input at a time")
    elif not kind:  # A user's own class of pipeline
        can_batch = False
    else:  # Whisper pads every sound to the same length, even alone.
        can_batch = kind == "ImageClassificationPipeline" or pipeline.model.config.model_type == "whisper"
    return partial(calls.predict, pipeline, can_batch=can_batch)
