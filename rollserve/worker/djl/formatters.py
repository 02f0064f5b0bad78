"""Finds a model.py's formatters, and calls each in the style that it was written in."""

import inspect
import logging
import re
from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType, ModuleType
from typing import Any, Literal

from rollserve.config.model import ModelSettings
from rollserve.errors import InvalidRequestError, StartupError, panics_as_errors
from rollserve.handlers.user_code.remedies import explained
from rollserve.worker.djl.api.encode_decode import decode
from rollserve.worker.djl.api.inputs import Input
from rollserve.worker.djl.api.request_io import RequestInput, TextInput

logger = logging.getLogger("rollserve.djl")

Function = Callable[..., Any]

# An "output" formatter is f(request_output), and a "response" formatter is f(reply). A "token" formatter, the style
# before DJL 0.29, is f(token, first, last, details, text[, id]).
OutputStyle = Literal["output", "token", "response"]

# A formatter's code shows its style by using one of these names.
_GETTERS = {"get_as_json", "get_as_string", "get_as_bytes", "get_data", "get_property", "get_content"}
_INPUT_NAMES = {"TextInput", "decode", *_GETTERS}
_OUTPUT_TYPES = re.compile("RequestOutput|TextGenerationOutput")
_OUTPUT_NAMES = {"sequences", "best_sequence_index", "finished", "get_tokens_as_dict"}


def marked(module: ModuleType | None, role: str) -> Function | None:
    """Finds the function that is decorated with `role`."""
    functions = (value for value in vars(module).values() if inspect.isroutine(value)) if module else ()
    return next((function for function in functions if getattr(function, f"is_{role}", False)), None)


@panics_as_errors()
def call_with(function: Function, *arguments: Any, **offered: Any) -> Any:
    """Passes None for a `self` parameter, and only the keywords that the function takes."""
    parameters = inspect.signature(function).parameters
    if not any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values()):
        offered = {name: value for name, value in offered.items() if name in parameters}
    return function(*_dummy_self(function), *arguments, **offered)


@dataclass(frozen=True)
class InputFormatter:
    function: Function
    takes_dict: bool  # DJL's async style, which maps a dict to a dict

    @classmethod
    def of(cls, function: Function, settings: ModelSettings) -> "InputFormatter":
        required = _required(function)
        if not _positional(function) or set(required[1:]) - {"tokenizer", "configs", "model_config", "rolling_batch"}:
            raise StartupError(
                f"The input formatter {_shown(function)} cannot be called. Write it as f(input_item, **kwargs)."
            )
        annotation = _first_annotation(function)
        if "Input" in annotation or _names(function) & _INPUT_NAMES:
            return cls(function, takes_dict=False)
        return cls(function, takes_dict=settings.is_async or "dict" in annotation.lower() or not annotation)

    def read(self, request: Input, **offered: Any) -> tuple[Any, RequestInput | None]:
        """Returns the body to serve, and the formatter's TextInput if it returned one."""
        given = decode(request, request.get_property("Content-Type")) if self.takes_dict else request
        try:
            with explained(None):
                result = call_with(self.function, given, **offered)
        except Exception as error:
            logger.error("the input formatter failed", exc_info=error)
            raise InvalidRequestError(f"The input formatter failed: {type(error).__name__}: {error}") from error
        if isinstance(result, dict):
            return result, None
        if not isinstance(result, TextInput):
            kind = type(result).__name__
            raise InvalidRequestError(f"The input formatter returned a {kind}, not a TextInput or a dict.")
        parameters = {name: value for name, value in (result.parameters or {}).items() if not callable(value)}
        return {"inputs": result.input_text, "parameters": parameters, "adapters": result.adapters}, result


@dataclass(frozen=True)
class OutputFormatter:
    function: Function
    style: OutputStyle
    dummy_self: tuple[None, ...]
    num_arguments: int

    @classmethod
    def of(cls, function: Function) -> "OutputFormatter":
        """DJL infers the style from the annotation alone. We also use the parameters and the names in the code."""
        style: OutputStyle = "response"
        count = len(_positional(function))
        if count >= 5 and len(_required(function)) <= 6:
            style = "token"
        elif count == 0 or len(_required(function)) > 1:
            raise StartupError(
                f"The output formatter {_shown(function)} cannot be called. Write it as "
                "f(request_output: TextGenerationOutput) or f(token, is_first, is_last, details, generated_text)."
            )
        elif _OUTPUT_TYPES.search(_first_annotation(function)) or _names(function) & _OUTPUT_NAMES:
            style = "output"
        return cls(function, style, _dummy_self(function), min(count, 6) if style == "token" else 1)

    @panics_as_errors()
    def __call__(self, *arguments: Any) -> Any:
        with explained(None):
            return self.function(*self.dummy_self, *arguments[: self.num_arguments])


@dataclass(frozen=True)
class Formatters:
    input: InputFormatter | None = None
    output: OutputFormatter | None = None

    @classmethod
    def of(cls, module: ModuleType | None, settings: ModelSettings, output: Function | None = None) -> "Formatters":
        reader, writer = marked(module, "input_formatter"), output or marked(module, "output_formatter")
        for role, function in (("input", reader), ("output", writer)):
            if function:
                logger.info("%s formatter %s", role, _shown(function))
        input_formatter = InputFormatter.of(reader, settings) if reader else None
        return cls(input_formatter, OutputFormatter.of(writer) if writer else None)

    def __bool__(self) -> bool:
        return bool(self.input or self.output)


def _dummy_self(function: Function) -> tuple[None, ...]:
    """DJL's own examples declare `self` on plain functions."""
    return (None,) if next(iter(inspect.signature(function).parameters), None) == "self" else ()


def _positional(function: Function) -> list[inspect.Parameter]:
    parameters = list(inspect.signature(function).parameters.values())[len(_dummy_self(function)) :]
    return [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def _required(function: Function) -> list[str]:
    return [parameter.name for parameter in _positional(function) if parameter.default is parameter.empty]


def _first_annotation(function: Function) -> str:
    first = _positional(function)[0]
    return "" if first.annotation is first.empty else str(first.annotation)


def _names(function: Function) -> set[str]:
    """The globals and attributes that the function uses."""
    pending = [getattr(inspect.unwrap(function), "__code__", None)]
    names: set[str] = set()
    while pending:
        if isinstance(code := pending.pop(), CodeType):
            names.update(code.co_names)
            pending += code.co_consts
    return names


def _shown(function: Function) -> str:
    return f"{getattr(function, '__name__', 'function')}({', '.join(inspect.signature(function).parameters)})"
