"""Chooses a model's built-in entrypoint, and asks it for a plan."""

import glob
import importlib.util
import logging
import os
import sys
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path
from types import ModuleType

from rollserve import host
from rollserve.config.entrypoints import ENTRYPOINTS
from rollserve.config.model import ModelConfig, ModelSettings
from rollserve.config.tasks import IMAGES, TENSORS
from rollserve.errors import StartupError
from rollserve.handlers.backend import BackendPlan, LoadContext
from rollserve.handlers.checkpoint.onnx import choose_onnx_file
from rollserve.handlers.sagemaker import entrypoint as sagemaker
from rollserve.handlers.vendor.arguments import check_unused

logger = logging.getLogger(__name__)

_TOKENIZERS = ("tokenizer*.json", "vocab.*", "*.model")
_VLLMS_POOLING_TASKS = ("text-embedding", "feature-extraction", "text-ranking")  # The vllm entrypoint only generates.


def entrypoint_name(model: ModelConfig) -> str:
    """The built-in entrypoint that the settings imply, or else the model's files do."""
    settings, named = model.settings, model.settings.named_entrypoint
    if named not in (None, "huggingface"):
        return named
    if not named:
        if model.sagemaker_script:
            return "sagemaker"
        if settings.runs_on_neuron(has_cores=bool(host.visible_neuron_cores(os.environ))):
            return "neuronx"
        weights = Path(model.folder or ".", settings.model_id or ".")
        for name, entrypoint in ENTRYPOINTS.items():
            if any(glob.glob(pattern, root_dir=weights) for pattern in entrypoint.model_files):  # noqa: PTH207
                return name
        if _is_plain_onnx(weights, settings):
            return "onnx"
    wants_vllm = settings.prefers_vllm and settings.named_task not in _VLLMS_POOLING_TASKS
    return "vllm" if wants_vllm and importlib.util.find_spec("vllm") else "huggingface"


def check_engine(model: ModelConfig) -> None:
    """The code's replies would differ from those that the engine's clients expect."""
    if model.settings.has_jvm_engine and model.has_user_code:
        raise model.settings.refusal(
            "engine", "a JVM engine does not run the model's Python code. Set engine=Python to run it, or remove it."
        )


def plan_backend(context: LoadContext, *, hooks: ModuleType | None = None) -> BackendPlan:
    """`hooks` is a module with SageMaker hooks that has been imported already, which settles the choice."""
    name, problems = entrypoint_name(context.model), context.model.settings.problems
    if hooks or name == "sagemaker" or (name == "huggingface" and not problems and _is_toolkits_pipeline(context)):
        return sagemaker.plan_backend(context, hooks, lambda context: _plan_checkpoint("huggingface", context))
    if problems:
        context.notes.begin("settings")
        raise StartupError(" ".join(problems))
    if name == "onnx":
        from rollserve.handlers.onnx import entrypoint as onnx

        _begin(name, context)
        return onnx.plan_backend(context)
    return _plan_checkpoint(name, context)


def _is_plain_onnx(folder: Path, settings: ModelSettings) -> bool:
    """Whether the model takes tensors or images. An ONNX file that reads text needs transformers' tokenizers."""
    task, files = replace(settings, engine="OnnxRuntime").named_task, glob.glob("*", root_dir=folder)  # noqa: PTH207
    reads_no_text = task == IMAGES if task else not any(fnmatch(file, name) for file in files for name in _TOKENIZERS)
    return task == TENSORS or (reads_no_text and choose_onnx_file(files, folder.name, settings) is not None)


def _is_toolkits_pipeline(context: LoadContext) -> bool:
    """The toolkit serves a model with no script through its default hooks. Text generation keeps the rolling batch."""
    model, settings = context.model, context.model.settings
    is_djls = settings.entrypoint or settings.has_jvm_engine or model.has_user_code
    if is_djls or not settings.container.answers_as_pipelines:
        return False
    if not settings.allows_rolling_batch:
        return True
    context.report("importing the entrypoint huggingface")
    from rollserve.handlers.checkpoint.opening import open_checkpoint
    from rollserve.handlers.huggingface.entrypoint import task_of

    context.notes.begin("access")
    checkpoint = open_checkpoint(context)
    context.notes.begin("model")
    if task_of(checkpoint, settings) != "text-generation":
        return True
    if names := checkpoint.generation.unsupported:
        logger.info("a pipeline serves, since a rolling batch cannot honour the checkpoint's %s", ", ".join(names))
    return bool(names)


def _begin(name: str, context: LoadContext) -> None:
    context.notes.begin("entrypoint")
    context.notes.ok(name)
    for entry in context.model.settings.unread_by(name):
        logger.warning("%s: %s has no effect on the %s entrypoint", entry.source, entry.shown, name)
    if name != "vllm":  # That one first takes the keys that vLLM knows.
        check_unused(context.model)


def _reason_for_transformers(entrypoint: str, context: LoadContext) -> str:
    """What rules the native runner out before any file is read."""
    runner = context.model.settings.runner
    reasons = {
        f"the {entrypoint} entrypoint serves": entrypoint != "huggingface",
        "it runs on a GPU": context.placement.gpus,
        f"option.runner is {runner}": runner not in ("auto", "native"),
    }
    return next(filter(reasons.get, reasons), "")


def _plan_checkpoint(name: str, context: LoadContext) -> BackendPlan:
    """Everything here is imported late, since a custom handler may not need numpy or torch, or may pin them."""
    notes, had_torch = context.notes, "torch" in sys.modules
    _begin(name, context)
    context.report(f"importing the entrypoint {name}")
    from rollserve.handlers.checkpoint.opening import open_checkpoint

    match name:
        case "huggingface":
            from rollserve.handlers.huggingface.entrypoint import plan_backend
        case "trtllm":
            from rollserve.handlers.trtllm.entrypoint import plan_backend
        case "neuronx":
            from rollserve.handlers.neuronx.entrypoint import plan_backend
        case "openvino":
            from rollserve.handlers.openvino.entrypoint import plan_backend
        case "vllm":
            from rollserve.handlers.vllm.entrypoint import plan_backend
    notes.begin("access")
    context = replace(context, needs_transformers=context.needs_transformers or _reason_for_transformers(name, context))
    model = open_checkpoint(context)
    notes.ok(
        f"{model.name} is on the Hub, at {model.source.commit}" if model.source.commit else "the folder can be read"
    )
    notes.begin("model")
    plan = plan_backend(model, context)
    model_type = plan.model_type or model.raw_config.get("model_type") or "built ahead"
    if "torch" in sys.modules and not had_torch:
        model.require_transformers("one of the model's files or modules needs them")
    return replace(plan, model_type=model_type, needs_transformers=model.needs_transformers)
