"""Imports a model's own code, and works out which kind of handler it is."""

import ast
import importlib
import inspect
import logging
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

from rollserve.config.entrypoints import ENTRYPOINTS
from rollserve.config.secrets import shown_location
from rollserve.errors import StartupError
from rollserve.handlers import user_code
from rollserve.handlers.backend import Backend, LoadContext
from rollserve.handlers.sagemaker.codecs import offer_as_toolkit
from rollserve.handlers.sagemaker.hooks import PARAMETERS as HOOKS
from rollserve.sources.fetch import fetch_file
from rollserve.worker.djl import calls, wrapped
from rollserve.worker.djl.api.inputs import Input
from rollserve.worker.djl.asynchronous import AsyncService
from rollserve.worker.djl.formatted import formatted_service
from rollserve.worker.djl.formatters import Formatters, marked
from rollserve.worker.djl.plain import PlainHandler, tabular_handle
from rollserve.worker.djl.rolling import RollingService
from rollserve.worker.loop import Service
from rollserve.worker.services.backends import service_for
from rollserve.worker.services.batching import BatchService

logger = logging.getLogger("rollserve.djl")

_OUR_FOLDER = str(Path(__file__).parent)
_TABULAR = ("djl_python.sklearn_handler", "djl_python.xgboost_handler")
_NO_PICKLES = "rollserve unpickles nothing. Load the model in an @init_handler in model.py."


@dataclass(frozen=True)
class UserCode:
    """A model's imported code. None of its functions has been called yet."""

    module: ModuleType
    role: Literal["backend", "tabular", "handler", "hooks", "formatters"]
    summary: str
    formatters: Formatters = Formatters()

    @property
    def loads_model(self) -> bool:
        """If false, a built-in entrypoint loads the model."""
        return self.role in ("backend", "tabular", "handler")


def find_code(context: LoadContext) -> UserCode | None:
    settings, folder = context.model.settings, context.model.folder
    is_built_in = settings.entrypoint in ENTRYPOINTS
    if (is_built_in or not settings.entrypoint) and not (folder and Path(folder, "model.py").is_file()):
        return None
    module = import_handler(context)
    if hasattr(module, "load_backend"):  # The module uses rollserve's internal interface.
        return UserCode(module, "backend", f"load_backend from {module.__file__}")
    if marked(module, "init_handler"):
        return UserCode(module, "tabular", f"@init_handler from {module.__file__}")
    if settings.entrypoint in _TABULAR:
        raise settings.refusal("entrypoint", _NO_PICKLES)
    if (handle := getattr(module, settings.handler, None)) and not is_built_in:
        try:
            inspect.signature(handle).bind(Input())
        except TypeError:
            raise StartupError(
                f"{settings.handler} in {module.__file__} must be a function of one argument, the Input."
            ) from None
        return UserCode(module, "handler", f"{settings.handler}(inputs) from {module.__file__}")

    formatters = Formatters.of(module, settings)
    kinds = [kind for kind, found in (("input", formatters.input), ("output", formatters.output)) if found]
    summary = f"{' and '.join(kinds)} formatter from {module.__file__}" if kinds else ""
    if any(hasattr(module, name) for name in HOOKS) and (not is_built_in or settings.entrypoint == "sagemaker"):
        return UserCode(module, "hooks", summary, formatters)
    if not formatters and not is_built_in:
        problem = f"{module.__file__} has no function {settings.handler}(inputs), no formatter and no SageMaker hook"
        if settings.entrypoint or "handler" in settings.given:
            raise StartupError(f"{problem}. Check the name, or option.handler.")
        logger.warning("%s, so the built-in handler serves", problem)
    return UserCode(module, "formatters", summary, formatters)


def load_service(code: UserCode, backend: Backend | None, context: LoadContext) -> Service:
    """`backend` is what the built-in entrypoint has loaded, unless the code loads the model itself."""
    module, settings = code.module, context.model.settings
    handle: Any = getattr(module, settings.handler, None)
    if code.role == "backend":
        return service_for(module.load_backend(context), context.model)
    if backend is None:
        return _custom_service(module, tabular_handle(module, context) if code.role == "tabular" else handle, context)
    names_async_service = settings.entrypoint and settings.given["entrypoint"].value.endswith("async_service")
    if code.role == "formatters" and inspect.iscoroutinefunction(handle) and names_async_service:
        fallback = formatted_service(backend, code.formatters, context)
        return AsyncService(_caller(module, handle, settings.handler), context, fallback)
    if not code.formatters:  # The front-end then parses requests, so it can resume them after a crash.
        return service_for(backend, context.model)
    return formatted_service(backend, code.formatters, context)


def import_handler(context: LoadContext) -> ModuleType:
    """Imports the user's own entrypoint, or model.py if none is set."""
    settings, folder = context.model.settings, Path(context.model.folder or ".").resolve()
    name = "model.py" if settings.entrypoint in (None, *ENTRYPOINTS, *_TABULAR) else str(settings.entrypoint)
    context.report(f"importing {shown_location(name)}")
    offer_as_toolkit()
    wrapped.worker_state.context = context
    if name.partition("?")[0].endswith(".py"):
        path = fetch_file(name) if name.startswith(("http://", "https://")) else folder / name
        if not path.is_file():
            problem = _NO_PICKLES if settings.entrypoint in _TABULAR else f"there is no file {path}. Check the name."
            raise settings.refusal("entrypoint", problem)
        module = user_code.import_file(path, folder)
    else:
        user_code.add_to_path(folder)
        try:
            module = importlib.import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):  # One of the module's own imports is missing.
                raise
            expected = f"a module, a .py file, or one of {', '.join(ENTRYPOINTS)}"
            raise settings.refusal("entrypoint", f"there is no such module. Expected {expected}.") from None
    wrapped.worker_state.module = module
    return module


def _custom_service(module: ModuleType, handle: Callable[..., Any], context: LoadContext) -> Service:
    settings = context.model.settings
    call = _caller(module, handle, settings.handler)
    if inspect.iscoroutinefunction(handle):
        logger.info("async handler %s from %s", settings.handler, module.__file__)
        return AsyncService(call, context)
    context.report("loading in the handler's warm-up call")
    calls.check_warm_up(call(calls.input_with(calls.warm_up_properties(context))))
    is_rolling = wrapped.worker_state.is_rolling or (settings.allows_rolling_batch and _encodes_steps(module))
    kind = "rolling-batch handler" if is_rolling else "handler"
    logger.info("%s %s from %s", kind, settings.handler, module.__file__)
    return RollingService(call, context) if is_rolling else BatchService(PlainHandler(call, context).handle, settings)


def _encodes_steps(module: ModuleType) -> bool:
    """Detects a rolling-batch handler by its use of Output.binary_encode(). The setting is unreliable, because DJL
    overrode it by model architecture, differently in each release."""
    folder = os.path.dirname(module.__file__ or "") + os.sep  # noqa: PTH120
    modules = filter(inspect.ismodule, (module, *sys.modules.values()))
    files = {str(vars(loaded).get("__file__")) for loaded in modules}
    own = [file for file in files if file.startswith(folder) and "-packages" not in file.removeprefix(folder)]
    own = [file for file in own if file.endswith(".py") and not file.startswith(_OUR_FOLDER)]
    nodes = (node for file in own for node in ast.walk(ast.parse(Path(file).read_bytes(), file)))
    return any(getattr(node, "attr", None) == "binary_encode" for node in nodes)


def _caller(module: ModuleType, handle: Callable[..., Any], usual_name: str) -> Callable[[Input], Any]:
    """Calls `handle`, unless the request names another function of the module."""

    def call(request: Input) -> Any:
        name = request.function_name or usual_name
        return (handle if name == usual_name else getattr(module, name))(request)

    return call
