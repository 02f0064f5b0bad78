"""Imports a model's own code, and works out which kind of handler it is."""

import ast
import importlib
import inspect
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

from rollserve.config.entrypoints import ENTRYPOINTS
from rollserve.config.model import ModelSettings
from rollserve.config.secrets import shown_location
from rollserve.errors import StartupError
from rollserve.handlers.backend import Backend, GenerationBackend, LoadContext
from rollserve.handlers.sagemaker import toolkits
from rollserve.handlers.sagemaker.hooks import PARAMETERS as HOOKS
from rollserve.handlers.user_code import importing
from rollserve.handlers.user_code.remedies import explained
from rollserve.sources.fetch import fetch_file
from rollserve.worker.djl import calls, estimators, wrapped
from rollserve.worker.djl.api.inputs import Input
from rollserve.worker.djl.formatted import formatted_service
from rollserve.worker.djl.formatters import Formatters, marked
from rollserve.worker.djl.plain import PlainHandler
from rollserve.worker.djl.rolling import RollingService
from rollserve.worker.loop import Service
from rollserve.worker.services.backends import service_for
from rollserve.worker.services.batching import BatchService

logger = logging.getLogger("rollserve.djl")


@dataclass(frozen=True)
class UserCode:
    """A model's imported code. None of its functions has been called yet."""

    module: ModuleType | None  # Only a tabular model may have none.
    role: Literal["backend", "tabular", "handler", "hooks", "formatters"]
    summary: str
    formatters: Formatters = Formatters()
    framework: estimators.Framework | None = None  # of a tabular model's file

    @property
    def loads_model(self) -> bool:
        """If false, a built-in handler loads the model."""
        return self.role in ("backend", "handler")


def find_code(context: LoadContext) -> UserCode | None:
    settings, folder = context.model.settings, context.model.folder
    is_built_in, named = settings.entrypoint in ENTRYPOINTS, estimators.BY_ENTRYPOINT.get(settings.entrypoint or "")
    framework = named or estimators.implied_by_files(context.model)
    if (is_built_in or named or not settings.entrypoint) and not (folder and Path(folder, "model.py").is_file()):
        return UserCode(None, "tabular", "", framework=framework) if framework else None
    module = import_handler(context)
    if hasattr(module, "load_backend"):  # The module uses rollserve's internal interface.
        return UserCode(module, "backend", f"load_backend from {module.__file__}")
    if named or marked(module, "init_handler"):
        return UserCode(module, "tabular", f"a tabular model's steps from {module.__file__}", framework=named)
    if framework and not vars(module).keys() & {settings.handler, "model_fn"}:
        return UserCode(module, "tabular", f"a tabular model's steps from {module.__file__}", framework=framework)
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


def load_service(code: UserCode, load_backend: Callable[[], Backend] | None, context: LoadContext) -> Service:
    """`load_backend` is the built-in handler's, unless the code loads the model itself."""
    module, settings = code.module, context.model.settings
    if load_backend is None:
        assert module
        if code.role == "backend":
            return service_for(module.load_backend(context), context.model)
        return _custom_service(module, context)
    is_async = inspect.iscoroutinefunction(getattr(module, settings.handler, None))
    names_async_service = "entrypoint" in settings.given and settings.given["entrypoint"].value.endswith(
        "async_service"
    )
    if module and code.role == "formatters" and is_async and names_async_service:
        from rollserve.worker.djl.asynchronous import AsyncService  # Other workers start sooner without asyncio.

        return AsyncService(
            _caller(module, context), context, lambda: formatted_service(load_backend(), code.formatters, context)
        )
    return built_in_service(load_backend(), code.formatters, context)


def built_in_service(backend: Backend, formatters: Formatters, context: LoadContext) -> Service:
    """Without formatters, which an adapter may bring too, the front-end parses requests and can resume them."""
    if formatters or (context.model.settings.has_adapters and isinstance(backend, GenerationBackend)):
        return formatted_service(backend, formatters, context)
    return service_for(backend, context.model)


def import_handler(context: LoadContext) -> ModuleType:
    """Imports the user's own entrypoint, or model.py if none is set."""
    settings, folder = context.model.settings, Path(context.model.folder or ".").resolve()
    is_built_in = settings.entrypoint in (None, *ENTRYPOINTS, *estimators.BY_ENTRYPOINT)
    name = "model.py" if is_built_in else str(settings.entrypoint)
    context.report(f"importing {shown_location(name)}")
    toolkits.offer()
    wrapped.worker_state.context = context
    with explained(context.model.folder):
        module = wrapped.worker_state.module = _import(name, folder, settings)
    return module


def _import(name: str, folder: Path, settings: ModelSettings) -> ModuleType:
    if name.partition("?")[0].endswith(".py"):
        path = fetch_file(name) if name.startswith(("http://", "https://")) else folder / name
        if not path.is_file():
            raise settings.refusal("entrypoint", f"there is no file {path}. Check the name.")
        return importing.import_file(path, folder)
    importing.add_to_path(folder)
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):  # One of the module's own imports is missing.
            raise
        expected = f"a module, a .py file, or one of {', '.join(ENTRYPOINTS)}"
        raise settings.refusal("entrypoint", f"there is no such module. Expected {expected}.") from None


def _custom_service(module: ModuleType, context: LoadContext) -> Service:
    settings, call = context.model.settings, _caller(module, context)
    if inspect.iscoroutinefunction(getattr(module, settings.handler)):
        from rollserve.worker.djl.asynchronous import AsyncService

        logger.info("async handler %s from %s", settings.handler, module.__file__)
        return AsyncService(call, context)
    context.report("loading in the handler's warm-up call")
    calls.check_warm_up(call(calls.input_with(calls.warm_up_properties(context))))
    is_rolling = wrapped.worker_state.rolling_batch or (settings.allows_rolling_batch and _encodes_steps(module))
    kind = "rolling-batch handler" if is_rolling else "handler"
    logger.info("%s %s from %s", kind, settings.handler, module.__file__)
    return RollingService(call, context) if is_rolling else BatchService(PlainHandler(call, context).handle, settings)


def _encodes_steps(module: ModuleType) -> bool:
    """Detects a rolling-batch handler by its use of binary_encode(). The setting is unreliable, because DJL overrode
    it by model architecture, differently in each release."""
    sources = importing.own_sources(module, Path(module.__file__ or "").parent)
    nodes = (node for _, tree in sources for node in ast.walk(tree))
    # These fields hold the name in an attribute, a variable and an import.
    return any(getattr(node, field, None) == "binary_encode" for node in nodes for field in ("attr", "id", "name"))


def _caller(module: ModuleType, context: LoadContext) -> Callable[[Input], Any]:
    """Calls `handle`, unless the request names another function of the module."""
    usual_name, folder = context.model.settings.handler, context.model.folder
    handle = getattr(module, usual_name)

    async def awaited(result: Awaitable[Any]) -> Any:
        with explained(folder):
            return await result

    def call(request: Input) -> Any:
        name = request.function_name or usual_name
        with explained(folder):
            result = (handle if name == usual_name else getattr(module, name))(request)
        return awaited(result) if inspect.iscoroutine(result) else result

    return call
