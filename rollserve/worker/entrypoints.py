"""Finds the entrypoint that a model's settings name, and has it load the back-end."""

import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType

from rollserve.config.model import ModelConfig
from rollserve.errors import StartupError
from rollserve.handlers.backend import Backend, LoadContext

_BUILT_IN = {"huggingface": "rollserve.handlers.huggingface"}
_UNAVAILABLE = ("trtllm", "neuronx", "openvino", "vllm", "sagemaker")
_BY_ROLLING_BATCH = {"trtllm": "trtllm", "tnx": "neuronx"}
_USER_CODE = ("model.py", "code/inference.py")
_REMEDY = "Set option.entryPoint=huggingface to serve the model on rollserve's own engine."


def load_backend(context: LoadContext) -> Backend:
    name = _choose(context.model)
    context.report(f"importing the entrypoint {name}")
    module = _import(name, context.model)
    backend: Backend = module.load_backend(context)
    return backend


def _choose(model: ModelConfig) -> str:
    if model.settings.entrypoint:
        return model.settings.entrypoint
    for file in _USER_CODE:
        if model.folder and Path(model.folder, file).is_file():
            raise StartupError(
                f"{Path(model.folder, file)} is a custom handler, and those are not supported. {_REMEDY}"
            )
    return _BY_ROLLING_BATCH.get(model.settings.rolling_batch, "huggingface")


def _import(name: str, model: ModelConfig) -> ModuleType:
    if name in _BUILT_IN:
        return importlib.import_module(_BUILT_IN[name])
    field = "entrypoint" if model.settings.entrypoint else "rolling_batch"
    if name in _UNAVAILABLE or name.startswith("djl_python."):
        raise model.settings.refusal(field, f"the {name} entrypoint is not supported. {_REMEDY}")
    try:
        module = (
            _import_file(Path(model.folder or ".", name)) if name.endswith(".py") else importlib.import_module(name)
        )
    except (ImportError, FileNotFoundError) as error:
        raise model.settings.refusal(field, f"cannot import it ({error}). {_REMEDY}") from error
    if not hasattr(module, "load_backend"):
        raise model.settings.refusal(field, f"custom handlers are not supported. {_REMEDY}")
    return module


def _import_file(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec, "a .py file always has a spec"
    assert spec.loader
    sys.dont_write_bytecode = True  # the model's folder is not ours to write in
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
