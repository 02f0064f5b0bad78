"""From a model's settings to the service that a worker runs."""

import dataclasses
import importlib
import importlib.util
import logging
import os
import sys
from pathlib import Path

from rollserve import host
from rollserve.config.model import BUILT_IN_ENTRYPOINTS, ModelConfig
from rollserve.config.specs import needs_fetching
from rollserve.errors import StartupError
from rollserve.handlers.backend import Backend, GenerationBackend, Handle, HandlerBackend, LoadContext, PipelineBackend
from rollserve.sources.fetch import fetch_folder
from rollserve.sources.requirements import use_requirements
from rollserve.worker.batching import BatchService
from rollserve.worker.loop import Service

logger = logging.getLogger(__name__)

_BY_FILE = {"openvino_model.xml": "openvino", "rank0.engine": "trtllm"}
DJL_LAYER = "djl_python._runtime.loader"  # it builds on rollserve, so it is found by name


def load_service(context: LoadContext) -> Service:
    _claim_neuron_cores(context.placement.gpus)
    context = with_local_weights(context)
    model = context.model
    if model.folder:
        _enter(Path(model.folder), context)
    check_script(model)
    is_built_in = model.settings.entrypoint in (None, *BUILT_IN_ENTRYPOINTS)
    if is_built_in and not (model.folder and Path(model.folder, "model.py").is_file()):
        return service_for(load_backend(context), model)
    service: Service = importlib.import_module(DJL_LAYER).load_service(context)
    return service


def check_script(model: ModelConfig) -> None:
    """SageMaker's SDK always sets SAGEMAKER_PROGRAM, and may put the default there whether or not a script exists."""
    name = os.environ.get("SAGEMAKER_PROGRAM")
    if name and name != "inference.py" and model.settings.entrypoint in (None, "sagemaker") and not model.has_user_code:
        raise StartupError(
            f"SAGEMAKER_PROGRAM={name}: the model's folder has no such file, in code/ or at its top. "
            "Check the name, or unset it to serve with the built-in handler."
        )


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
        for file, name in _BY_FILE.items():
            if os.path.isfile(weights / file):  # noqa: PTH113
                return name
    return "vllm" if settings.prefers_vllm and importlib.util.find_spec("vllm") else "huggingface"


def load_backend(context: LoadContext, name: str | None = None) -> Backend:
    """From a built-in entrypoint: as if option.entryPoint named this one, or else the one that is implied."""
    model, settings = context.model, context.model.settings
    as_named = dataclasses.replace(settings, entrypoint=name or settings.entrypoint)
    name = entrypoint_name(dataclasses.replace(model, settings=as_named))
    if name != "sagemaker":
        if settings.problems:
            raise StartupError(settings.problems[0])
        for entry in settings.unread_by(name):
            logger.warning("%s: %s has no effect on the %s entrypoint", entry.source, entry.shown, name)
    context.report(f"importing the entrypoint {name}")
    backend: Backend = importlib.import_module(f"rollserve.handlers.{name}").load_backend(context)
    return backend


def service_for(backend: Backend, model: ModelConfig) -> Service:
    if isinstance(backend, GenerationBackend):
        from rollserve.worker.generation import GenerationService  # late, so that a model may pin its own numpy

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


def _claim_neuron_cores(devices: tuple[str, ...]) -> None:
    """Before any handler imports Neuron's runtime, which would otherwise take every core."""
    if cores := [name.removeprefix(host.NEURON_PREFIX) for name in devices if name.startswith(host.NEURON_PREFIX)]:
        os.environ["NEURON_RT_VISIBLE_CORES"] = f"{cores[0]}-{cores[-1]}" if len(cores) > 1 else cores[0]
        os.environ.pop("NEURON_RT_NUM_CORES", None)


def _enter(folder: Path, context: LoadContext) -> None:
    """Handlers are ordinary Python: they open files and import their siblings by bare name."""
    os.chdir(folder)
    sys.dont_write_bytecode = True  # the folder is not ours to write in
    for file in (folder / "requirements.txt", folder / "code" / "requirements.txt"):
        if file.is_file():
            use_requirements(file, folder, context.report)
