"""Imports a model's own code, and works out which kind of handler it is."""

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

from djl_python._runtime import calls, wrapped
from djl_python._runtime.asynchronous import AsyncService
from djl_python._runtime.formatted import formatted_service
from djl_python._runtime.formatters import Formatters, marked
from djl_python._runtime.plain import PlainHandler, tabular_handle
from djl_python._runtime.rolling import RollingService
from djl_python.inputs import Input
from rollserve.config.model import BUILT_IN_ENTRYPOINTS
from rollserve.errors import StartupError
from rollserve.handlers import sagemaker, user_code
from rollserve.handlers.backend import LoadContext
from rollserve.handlers.sagemaker.codecs import offer_as_toolkit
from rollserve.handlers.sagemaker.hooks import PARAMETERS as HOOKS
from rollserve.sources.fetch import fetch_file
from rollserve.worker.batching import BatchService
from rollserve.worker.entrypoints import load_backend, service_for
from rollserve.worker.loop import Service

logger = logging.getLogger("rollserve.djl")

_OUR_FOLDER = str(Path(__file__).parents[1])
_TABULAR = ("djl_python.sklearn_handler", "djl_python.xgboost_handler")
_NO_PICKLES = "rollserve unpickles nothing. Load the model in an @init_handler in model.py."


@dataclass(frozen=True)
class Plan:
    """What a model's code turned out to be. It has been imported, and none of its functions has been called."""

    module: ModuleType
    role: Literal["handler", "hooks", "formatters"]  # with the last, a built-in entrypoint loads the model
    summary: str
    load: Callable[[], Service]


def load_service(context: LoadContext) -> Service:
    return plan_service(context).load()


def plan_service(context: LoadContext) -> Plan:
    model, settings = context.model, context.model.settings
    module = import_handler(context)

    def handler(name: str, load: Callable[[], Service]) -> Plan:
        return Plan(module, "handler", f"{name} from {module.__file__}", load)

    if hasattr(module, "load_backend"):  # written against rollserve's own, internal, interface
        return handler("load_backend", lambda: service_for(module.load_backend(context), model))
    if marked(module, "init_handler"):
        return handler("@init_handler", lambda: _custom_service(module, tabular_handle(module, context), context))
    if settings.entrypoint in _TABULAR:
        raise settings.refusal("entrypoint", _NO_PICKLES)

    is_built_in = settings.entrypoint in BUILT_IN_ENTRYPOINTS
    handle: Any = getattr(module, settings.handler, None)
    if handle and not is_built_in:
        try:
            inspect.signature(handle).bind(Input())
        except TypeError:
            raise StartupError(
                f"{settings.handler} in {module.__file__} must be a function of one argument, the Input."
            ) from None
        return handler(f"{settings.handler}(inputs)", lambda: _custom_service(module, handle, context))

    formatters = Formatters.of(module, settings)
    roles = [role for role, found in (("input", formatters.input), ("output", formatters.output)) if found]
    summary = f"{' and '.join(roles)} formatter from {module.__file__}" if roles else ""
    if any(hasattr(module, name) for name in HOOKS) and (not is_built_in or settings.entrypoint == "sagemaker"):
        return Plan(
            module,
            "hooks",
            summary,
            lambda: formatted_service(sagemaker.load_backend(context, module), formatters, context),
        )
    if not formatters and not is_built_in:
        problem = f"{module.__file__} has no function {settings.handler}(inputs), no formatter and no SageMaker hook"
        if settings.entrypoint or "handler" in settings.given:
            raise StartupError(f"{problem}. Check the name, or option.handler.")
        logger.warning("%s, so the built-in handler serves", problem)
    return Plan(module, "formatters", summary, lambda: _built_in_service(module, formatters, context))


def _built_in_service(module: ModuleType, formatters: Formatters, context: LoadContext) -> Service:
    settings = context.model.settings
    handle = getattr(module, settings.handler, None)
    service = formatted_service(load_backend(context), formatters, context)
    if (
        settings.entrypoint in BUILT_IN_ENTRYPOINTS
        and inspect.iscoroutinefunction(handle)
        and settings.given["entrypoint"].value.endswith("async_service")
    ):
        return AsyncService(_caller(module, handle, settings.handler), context, fallback=service)
    return service


def import_handler(context: LoadContext) -> ModuleType:
    """The entrypoint, if it is the user's own; otherwise model.py."""
    settings, folder = context.model.settings, Path(context.model.folder or ".").resolve()
    name = "model.py" if settings.entrypoint in (None, *BUILT_IN_ENTRYPOINTS, *_TABULAR) else str(settings.entrypoint)
    context.report(f"importing {name.partition('?')[0]}")
    offer_as_toolkit()
    wrapped.ambient.context = context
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
            if not f"{name}.".startswith(f"{error.name}."):  # something that it imports is missing
                raise
            expected = f"a module, a .py file, or one of {', '.join(BUILT_IN_ENTRYPOINTS)}"
            raise settings.refusal("entrypoint", f"there is no such module. Expected {expected}.") from None
    wrapped.ambient.module = module
    return module


def _custom_service(module: ModuleType, handle: Callable[..., Any], context: LoadContext) -> Service:
    settings = context.model.settings
    call = _caller(module, handle, settings.handler)
    if inspect.iscoroutinefunction(handle):
        logger.info("async handler %s from %s", settings.handler, module.__file__)
        return AsyncService(call, context)
    context.report("loading in the handler's warm-up call")
    calls.check_warm_up(call(calls.input_with(calls.warm_up_properties(context))))
    is_rolling = wrapped.ambient.is_rolling or (settings.allows_rolling_batch and _encodes_steps(module))
    logger.info(
        "%s %s from %s", "rolling-batch handler" if is_rolling else "handler", settings.handler, module.__file__
    )
    return RollingService(call, context) if is_rolling else BatchService(PlainHandler(call, context).handle, settings)


def _encodes_steps(module: ModuleType) -> bool:
    """Whether the handler drives a rolling batch. The setting cannot say: DJL turned that on and off by the model's
    architecture, differently in each release. But only such a handler has a use for Output.binary_encode()."""
    folder = os.path.dirname(module.__file__ or "") + os.sep  # noqa: PTH120
    files = {
        str(vars(loaded).get("__file__")) for loaded in (module, *sys.modules.values()) if inspect.ismodule(loaded)
    }
    own = [file for file in files if file.startswith(folder) and "-packages" not in file.removeprefix(folder)]
    own = [file for file in own if file.endswith(".py") and not file.startswith(_OUR_FOLDER)]
    return any(b"binary_encode" in Path(file).read_bytes() for file in own)


def _caller(module: ModuleType, handle: Callable[..., Any], usual_name: str) -> Callable[[Input], Any]:
    """Calls `handle`, or the other function of the module that a request names."""

    def call(request: Input) -> Any:
        name = request.function_name or usual_name
        return (handle if name == usual_name else getattr(module, name))(request)

    return call
