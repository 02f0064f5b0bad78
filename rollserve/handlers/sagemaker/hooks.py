"""Finds a script's hooks, and decides how to call each."""

import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

from rollserve.errors import StartupError

PARAMETERS = {
    "model_fn": ("model_dir",),
    "input_fn": ("data", "content_type"),
    "predict_fn": ("data", "model"),
    "output_fn": ("prediction", "accept"),
    "transform_fn": ("model", "data", "content_type", "accept"),
}
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)

Hook = Callable[..., Any]  # takes the context, and then the hook's usual arguments


def find_hooks(module: ModuleType) -> dict[str, Hook]:
    hooks = {name: _adapt(name, getattr(module, name), module) for name in PARAMETERS if hasattr(module, name)}
    if not hooks:
        own = [name for name, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        found = f" It defines {', '.join(own)}." if own else ""
        raise StartupError(f"{module.__file__} has none of the hooks {', '.join(PARAMETERS)}.{found} Check the names.")
    if "transform_fn" in hooks and (others := [name for name in hooks if name not in ("model_fn", "transform_fn")]):
        raise StartupError(
            f"{module.__file__} has both transform_fn and {others[0]}. transform_fn replaces input_fn, predict_fn and "
            "output_fn, so keep the one or the others."
        )
    return hooks


def with_content_type(result: Any, accept: str) -> tuple[Any, str]:
    """SageMaker's other toolkits let a hook return its body together with a content type."""
    is_pair = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], str)
    return (result[0], result[1]) if is_pair else (result, accept)


def _adapt(name: str, function: Any, module: ModuleType) -> Hook:
    """The signature decides how the context is passed. A decorator's signature counts, unless it takes *args."""
    usual = PARAMETERS[name]
    try:
        signature = inspect.signature(inspect.unwrap(function, stop=_has_own_parameters), follow_wrapped=False)
    except ValueError:  # A built-in function may have no signature.
        return lambda _, *arguments: function(*arguments)
    except TypeError:
        raise StartupError(f"{name} in {module.__file__} is not a function.") from None

    def accepts(*arguments: str, **keywords: str) -> bool:
        try:
            signature.bind(*arguments, **keywords)
        except TypeError:
            return False
        return True

    positional = [parameter for parameter in signature.parameters.values() if parameter.kind in _POSITIONAL]
    if "context" in signature.parameters and accepts(*usual, context=""):
        return lambda context, *arguments: function(*arguments, context=context)
    # As in the toolkit, one extra parameter of any name is the context, unless it has a default other than None.
    is_for_context = len(positional) == len(usual) + 1 and positional[-1].default in (None, inspect.Parameter.empty)
    if is_for_context and accepts(*usual, ""):
        return lambda context, *arguments: function(*arguments, context)
    if accepts(*usual):
        return lambda _, *arguments: function(*arguments)
    form = ", ".join(usual)
    raise StartupError(
        f"{name}{signature} in {module.__file__} cannot be called. "
        f"Write it as {name}({form}) or {name}({form}, context)."
    )


def _has_own_parameters(function: Any) -> bool:
    parameters = inspect.signature(function, follow_wrapped=False).parameters.values()
    return not any(parameter.kind == inspect.Parameter.VAR_POSITIONAL for parameter in parameters)
