"""DJL's scikit-learn and XGBoost handlers. A model.py may replace any of their four steps."""

import logging
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any

from rollserve.bodies import payloads
from rollserve.bodies.payloads import CSV, JSON, JSON_LINES, Payload
from rollserve.errors import InvalidRequestError, StartupError, panics_as_errors
from rollserve.handlers import examples
from rollserve.handlers.backend import HandlerBackend, LoadContext, Response
from rollserve.handlers.sagemaker.codecs import as_line
from rollserve.handlers.sagemaker.context import Context
from rollserve.handlers.sagemaker.hooks import PARAMETERS as HOOKS, find_hooks, with_content_type
from rollserve.handlers.user_code.remedies import explained
from rollserve.protocol import Invocation
from rollserve.worker.djl import calls, estimators
from rollserve.worker.djl.api.encode_decode import csv_numbers, decode
from rollserve.worker.djl.api.inputs import Input
from rollserve.worker.djl.api.outputs import Output
from rollserve.worker.djl.formatters import call_with, marked

logger = logging.getLogger("rollserve.djl")

_ROLES = ("init_handler", "input_formatter", "prediction_handler", "output_formatter")


@dataclass(frozen=True)
class _Steps:
    """The user's own steps, whether they were written as DJL's decorated functions or as SageMaker's hooks."""

    load: Callable[[str], Any] | None = None
    read: Callable[[Input], Any] | None = None
    predict: Callable[[Any, Any], Any] | None = None
    write: Callable[[Any, str], Output] | None = None
    csv_end: str = ""  # DJL ends a CSV reply without a line break.


def plan_tabular(
    framework: estimators.Framework | None, module: ModuleType | None, context: LoadContext
) -> Callable[[], HandlerBackend]:
    """Returns the function that loads the model. Only a module with an @init_handler needs no `framework`."""
    config, folder = context.model, context.model.folder or "."
    hook_context = Context(context, folder)
    steps = _decorated_steps(module) or _hook_steps(module, hook_context)
    file = None
    if not steps.load:
        assert framework
        context.notes.begin("model")
        if config.settings.problems:
            raise StartupError(" ".join(config.settings.problems))
        file = estimators.find_model_file(framework, config)
        context.notes.ok(f"{file.path.name} as {file.format_name}, with {framework.library.label}")

    def load() -> HandlerBackend:
        context.report("loading the model")
        with explained(folder):
            model = steps.load(folder) if steps.load else None
            if model is None and framework and estimators.has_model_file(framework, config):
                model = (file or estimators.find_model_file(framework, config)).load()
        return HandlerBackend(_Handler(steps, model, hook_context, context).handle, example=_example(model))

    return load


def _example(model: Any) -> str | None:
    width = model.num_features() if _is_booster(model) else getattr(model, "n_features_in_", None)
    return examples.for_array([1, int(width)]) if width else None


def _is_booster(model: Any) -> bool:
    xgboost = sys.modules.get("xgboost")
    return xgboost is not None and isinstance(model, xgboost.Booster)


def _decorated_steps(module: ModuleType | None) -> _Steps | None:
    load, read, predict, write = (marked(module, role) for role in _ROLES)
    if not (load or read or predict or write):
        return None
    if hooks := [
        name for name in HOOKS if hasattr(module, name) and getattr(module, name) not in (load, read, predict, write)
    ]:
        logger.warning("model.py has decorated functions, so as in DJL these are not called: %s", ", ".join(hooks))
    return _Steps(
        load and partial(call_with, load),
        read and (lambda request: call_with(read, request, content_type=request.get_property("Content-Type"))),
        predict and partial(call_with, predict),
        write and (lambda result, _: Output().add(call_with(write, result))),
        csv_end="\n" if load else "",  # Models with an @init_handler have always had one here.
    )


def _hook_steps(module: ModuleType | None, context: Context) -> _Steps:
    hooks = find_hooks(module) if module and vars(module).keys() & HOOKS else {}
    if "transform_fn" in hooks:
        raise StartupError("This handler calls no transform_fn. Split it into input_fn, predict_fn and output_fn.")

    def read(request: Input) -> Any:
        return hooks["input_fn"](context, request.get_as_bytes(), request.get_property("Content-Type") or JSON)

    def write(result: Any, accept: str) -> Output:
        body, content_type = with_content_type(hooks["output_fn"](context, result, accept), accept)
        return Output().add(body).add_property("Content-Type", content_type)

    return _Steps(
        partial(hooks["model_fn"], context) if "model_fn" in hooks else None,
        read if "input_fn" in hooks else None,
        partial(hooks["predict_fn"], context) if "predict_fn" in hooks else None,
        write if "output_fn" in hooks else None,
    )


class _Handler:
    def __init__(self, steps: _Steps, model: Any, hook_context: Context, context: LoadContext) -> None:
        self._steps, self._model, self._hook_context = steps, model, hook_context
        self._config = context.model
        self._base = calls.base_properties(context)

    def handle(self, invocations: list[Invocation]) -> list[Response]:
        return [self._respond(invocation) for invocation in invocations]

    def _respond(self, invocation: Invocation) -> Response:
        self._hook_context.begin(invocation, response := Response())
        try:
            with panics_as_errors(), explained(self._config.folder):
                answer = calls.to_response(self._answer(calls.to_input(invocation, self._base)))
        except Exception as error:
            return Response.for_exception(error)
        response.body, response.headers = answer.body, answer.headers | response.headers
        return response

    def _answer(self, request: Input) -> Output:
        accept = self._accept(request.get_property("Accept") or "")
        if self._steps.read:
            return self._write(self._predict(self._steps.read(request)), accept)
        payload = calls.payload_of(request)
        if payload.media_type in (JSON, JSON_LINES):
            (line, body), *_ = records = payload.records()
            if line:
                outputs = (self._write(self._predict(_features(record)), accept) for _, record in records)
                lines = b"".join(as_line(calls.to_response(output).body) for output in outputs)
                return Output().add(lines).add_property("Content-Type", CSV if accept == CSV else JSON_LINES)
        elif payload.media_type == CSV:
            body = csv_numbers(payload.text())
        elif isinstance((body := decode(request, payload.content_type))["inputs"], bytes | bytearray):
            raise InvalidRequestError(str(payload.unsupported("application/x-npy", "tensor/ndlist", "tensor/npz")))
        elif payload.media_type.endswith(("npy", "npz", "ndlist")) and len(body["inputs"]) == 1:
            (body,) = body["inputs"]
        return self._write(self._predict(_features(body)), accept)

    def _accept(self, header: str) -> str:
        default = self._config.settings.default_accept
        if header in ("", "*/*"):
            header = default
        if self._steps.write:
            return header
        offers = (JSON, CSV, JSON_LINES)
        if "/*" not in header and not any(Payload(b"", item).media_type in offers for item in header.split(",")):
            raise InvalidRequestError(f"Accept {header[:100]!r} is not supported. Ask for {JSON} or {CSV}.")
        return payloads.preferred(header, offers, default if default in offers else JSON)

    def _predict(self, features: Any) -> Any:
        import numpy as np

        is_array = isinstance(features, np.ndarray)
        if is_array and features.ndim == 1 and features.dtype.kind in "biuf":  # It is one row.
            features = features.reshape(1, -1)
        if self._steps.predict and (result := self._steps.predict(features, self._model)) is not None:
            return result
        if _is_booster(self._model) and not isinstance(features, (xgboost := sys.modules["xgboost"]).DMatrix):
            if features.shape[-1] != (count := self._model.num_features()):  # XGBoost would take the rest as missing.
                raise InvalidRequestError(f"A row has {features.shape[-1]} features, and the model takes {count}.")
            names = self._model.feature_names if is_array else None
            features = xgboost.DMatrix(_numbers(features) if is_array else features, feature_names=names)
        return self._model.predict(features)

    def _write(self, result: Any, accept: str) -> Output:
        if self._steps.write:
            return self._steps.write(result, accept)
        output = Output().add_property("Content-Type", accept)
        if accept == CSV:
            return output.add(_to_csv(result) + self._steps.csv_end)
        return output.add(as_line({"predictions": result}) if accept == JSON_LINES else {"predictions": result})


def _features(body: Any) -> Any:
    import numpy as np

    if isinstance(body, dict) and "inputs" not in body:
        raise InvalidRequestError('The body has no inputs. Send rows, as in {"inputs": [[1.5, 2]]}.')
    try:
        return np.atleast_2d(body["inputs"] if isinstance(body, dict) else body)
    except ValueError:
        raise InvalidRequestError("The rows differ in length. Give each a value for every feature.") from None


def _numbers(rows: Any) -> Any:
    try:
        return rows.astype(float) if rows.dtype.kind in "OU" else rows
    except (ValueError, TypeError) as error:
        raise InvalidRequestError(f"A feature is no number ({str(error)[:100]}). Send null for a gap.") from None


def _to_csv(result: Any) -> str:
    """An array's numbers are written with the fewest digits that their own width needs."""
    if hasattr(result, "ndim"):
        import numpy as np

        result = np.atleast_1d(result).astype(str).tolist()
    return payloads.to_csv(result).decode().removesuffix("\n")
