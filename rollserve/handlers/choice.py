"""Chooses a model's built-in entrypoint, and asks it for a plan."""

import glob
import importlib.util
import logging
import os
from dataclasses import replace
from pathlib import Path
from types import ModuleType

from rollserve import host
from rollserve.config.entrypoints import ENTRYPOINTS
from rollserve.config.model import ModelConfig
from rollserve.errors import StartupError
from rollserve.handlers.backend import BackendPlan, LoadContext
from rollserve.handlers.sagemaker import entrypoint as sagemaker

logger = logging.getLogger(__name__)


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
    return "vllm" if settings.prefers_vllm and importlib.util.find_spec("vllm") else "huggingface"


def plan_backend(context: LoadContext, *, hooks: ModuleType | None = None) -> BackendPlan:
    """`hooks` is a module with SageMaker hooks that has been imported already, which settles the choice."""
    name, problems = entrypoint_name(context.model), context.model.settings.problems
    if hooks or name == "sagemaker":
        return sagemaker.plan_backend(context, hooks, lambda context: _plan_checkpoint("huggingface", context))
    if problems:
        context.notes.begin("settings")
        raise StartupError(" ".join(problems))
    return _plan_checkpoint(name, context)


def _plan_checkpoint(name: str, context: LoadContext) -> BackendPlan:
    """Everything here is imported late, since it loads torch, which a custom handler may not need or may pin."""
    notes = context.notes
    notes.begin("entrypoint")
    notes.ok(name)
    for entry in context.model.settings.unread_by(name):
        logger.warning("%s: %s has no effect on the %s entrypoint", entry.source, entry.shown, name)
    context.report(f"importing the entrypoint {name}")
    from rollserve.handlers.checkpoint.files import Checkpoint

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
    model = Checkpoint(context)
    notes.ok(
        f"{model.name} is on the Hub, at {model.source.commit}" if model.source.commit else "the folder can be read"
    )
    notes.begin("model")
    return replace(plan_backend(model, context), model_type=model.raw_config.get("model_type") or "built ahead")
