"""From a model's settings to the service that a worker runs."""

import dataclasses
import importlib
import os
import sys
from pathlib import Path

from rollserve.config.model import BUILT_IN_ENTRYPOINTS, ModelConfig
from rollserve.config.specs import needs_fetching
from rollserve.errors import StartupError
from rollserve.handlers.backend import Backend, GenerationBackend, Handle, HandlerBackend, LoadContext, PipelineBackend
from rollserve.sources.fetch import fetch_folder
from rollserve.sources.requirements import use_requirements
from rollserve.worker.batching import BatchService
from rollserve.worker.generation import GenerationService
from rollserve.worker.loop import Service

_AVAILABLE = ("huggingface", "sagemaker")
_BY_ROLLING_BATCH = {"trtllm": "trtllm", "tnx": "neuronx"}
_DJL_LAYER = "djl_python._runtime.loader"  # it builds on rollserve, so it is found by name


def load_service(context: LoadContext) -> Service:
    context = with_local_weights(context)
    model = context.model
    if model.folder:
        _enter(Path(model.folder), context)
    is_built_in = model.settings.entrypoint in (None, *BUILT_IN_ENTRYPOINTS)
    if is_built_in and not (model.folder and Path(model.folder, "model.py").is_file()):
        return service_for(load_backend(context), model)
    service: Service = importlib.import_module(_DJL_LAYER).load_service(context)
    return service


def entrypoint_name(model: ModelConfig) -> str:
    """The built-in entrypoint that the settings imply."""
    settings = model.settings
    if settings.entrypoint in BUILT_IN_ENTRYPOINTS:
        return settings.entrypoint
    return "sagemaker" if model.sagemaker_script else _BY_ROLLING_BATCH.get(settings.rolling_batch, "huggingface")


def load_backend(context: LoadContext, name: str | None = None) -> Backend:
    """From a built-in entrypoint: this one, or the one that the settings imply."""
    settings = context.model.settings
    name = name or entrypoint_name(context.model)
    if name not in _AVAILABLE:
        raise settings.refusal(
            "entrypoint" if settings.entrypoint == name else "rolling_batch",
            f"the {name} entrypoint is not supported. The huggingface entrypoint serves on rollserve's own engine.",
        )
    if settings.problems and name != "sagemaker":
        raise StartupError(settings.problems[0])
    context.report(f"importing the entrypoint {name}")
    backend: Backend = importlib.import_module(f"rollserve.handlers.{name}").load_backend(context)
    return backend


def service_for(backend: Backend, model: ModelConfig) -> Service:
    if isinstance(backend, GenerationBackend):
        return GenerationService(backend, model.settings.max_sequences)
    return BatchService(handle_for(backend, model), model.settings, getattr(backend, "task", None))


def handle_for(backend: Backend, model: ModelConfig) -> Handle:
    if isinstance(backend, HandlerBackend):
        return backend.handle
    assert isinstance(backend, PipelineBackend)
    from rollserve.worker.predictions import Predictions  # it imports numpy, which a plain handler may not need

    return Predictions(backend, model.settings).handle


def with_local_weights(context: LoadContext) -> LoadContext:
    """Makes option.model_id an absolute folder, unless it is a Hub id."""
    model, location = context.model, context.model.settings.model_id
    if not location:
        return context
    places = (Path(model.folder or ".", location), Path(os.path.expanduser(location)))  # noqa: PTH111
    location = next((str(place.resolve()) for place in places if os.path.exists(place)), location)  # noqa: PTH110
    if needs_fetching(location):
        location = str(fetch_folder(location, context.report))
    settings = dataclasses.replace(model.settings, model_id=location)
    return dataclasses.replace(context, model=dataclasses.replace(model, settings=settings))


def _enter(folder: Path, context: LoadContext) -> None:
    """Handlers are ordinary Python: they open files and import their siblings by bare name."""
    os.chdir(folder)
    sys.dont_write_bytecode = True  # the folder is not ours to write in
    for file in (folder / "requirements.txt", folder / "code" / "requirements.txt"):
        if file.is_file():
            use_requirements(file, folder, context.report)
