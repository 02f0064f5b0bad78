"""Runs a request through a script's hooks."""

import contextlib
import dataclasses
import logging
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, cast

from rollserve.bodies import payloads
from rollserve.bodies.payloads import CSV, JSON, JSON_LINES, Payload
from rollserve.config.secrets import hide_secrets_in
from rollserve.errors import RequestError, panics_as_errors
from rollserve.handlers import backend, user_code
from rollserve.handlers.backend import BackendPlan, HandlerBackend, LoadContext, PipelineBackend, Response, as_bytes
from rollserve.handlers.sagemaker import codecs
from rollserve.handlers.sagemaker.context import Context
from rollserve.handlers.sagemaker.hooks import Hook, find_hooks
from rollserve.protocol import Invocation

logger = logging.getLogger(__name__)


def plan_backend(
    context: LoadContext, module: ModuleType | None, plan_default: Callable[[LoadContext], BackendPlan]
) -> BackendPlan:
    """Uses the hooks of `module` or of the model's script. Without a model_fn, `plan_default` plans a pipeline."""
    if module is None and (script := context.model.sagemaker_script):
        codecs.offer_as_toolkit()
        module = user_code.import_file(script, Path(context.model.folder or "."))
    hooks = find_hooks(module) if module else {}
    context.notes.ok("SageMaker hooks: " + (f"{', '.join(hooks)} from {module.__file__}" if module else "the defaults"))
    context.notes.begin("access")
    fetch_weights = _locate_weights(context)
    default = None
    if "model_fn" not in hooks:
        default = plan_default(dataclasses.replace(context, model=context.model.with_settings(rolling_batch="disable")))

    def load() -> HandlerBackend:
        model_dir = str(fetch_weights())
        hook_context = Context(context, model_dir)
        if default:
            model = cast(PipelineBackend, default.load()).pipeline
        else:
            context.report("calling model_fn")
            model = hooks["model_fn"](hook_context, model_dir)
        return HandlerBackend(_Handler(hooks, hook_context, model, context).handle)

    return dataclasses.replace(default, load=load) if default else BackendPlan(load=load)


class _Handler:
    def __init__(self, hooks: dict[str, Hook], context: Context, model: Any, load: LoadContext) -> None:
        self._hooks, self._context, self._model, self._load = hooks, context, model, load

    def handle(self, invocations: list[Invocation]) -> list[Response]:
        return [self._respond(invocation) for invocation in invocations]

    def _respond(self, invocation: Invocation) -> Response:
        self._context.begin(invocation)
        response = self._context.response
        try:
            with self._time_limit():
                result, content_type = self._transform(invocation)
            if isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], str):
                result, content_type = result  # SageMaker's other toolkits allow this pair.
            response.body = as_bytes(result)
        except Exception as error:
            return _refusal(error)
        response.headers = {"Content-Type": content_type} | response.headers
        return response

    @panics_as_errors()
    def _transform(self, invocation: Invocation) -> tuple[Any, str]:
        content_type, accept = invocation.header("Content-Type") or JSON, invocation.header("Accept") or JSON
        if "*/*" in accept or ("," in accept and not self._hooks.keys() & {"output_fn", "transform_fn"}):
            accept = payloads.preferred(accept, (*codecs.WRITABLE, JSON_LINES), JSON)
        payload = Payload(invocation.body, content_type)
        if payload.media_type == JSON_LINES and not self._hooks.keys() & {"input_fn", "transform_fn"}:
            results = (self._output(self._predict(record), JSON) for _, record in payload.json_lines())
            return b"".join(as_bytes(result).replace(b"\n", b"") + b"\n" for result in results), JSON_LINES
        data = payload.text() if content_type in (JSON, CSV) else payload.body
        if transform_fn := self._hooks.get("transform_fn"):
            return transform_fn(self._context, self._model, data, content_type, accept), accept
        input_fn = self._hooks.get("input_fn")
        parsed = input_fn(self._context, data, content_type) if input_fn else codecs.decode(data, content_type)
        return self._output(self._predict(parsed), accept), accept

    def _predict(self, data: Any) -> Any:
        if predict_fn := self._hooks.get("predict_fn"):
            return predict_fn(self._context, data, self._model)
        if not isinstance(data, dict):
            data = {"inputs": data}
        parameters = data.pop("parameters", None) or {}
        inputs = data.get("inputs", data)
        if not self._is_pipeline:
            return self._model(inputs, **parameters)
        from rollserve.handlers.huggingface.pipelines import checked_call, every_label, wants_every_label

        with checked_call(self._model, inputs, parameters) as (inputs, options):
            if wants_every_label(self._model, options):
                return every_label(self._model, inputs, options)
            return self._model(inputs, **options)

    @property
    def _is_pipeline(self) -> bool:
        return all(hasattr(self._model, name) for name in ("task", "preprocess", "model", "tokenizer"))

    def _time_limit(self) -> contextlib.AbstractContextManager[None]:
        if not self._is_pipeline:
            return contextlib.nullcontext()
        from rollserve.handlers.huggingface.costs import time_limit

        return time_limit(self._model.model, self._load.model.settings.predict_timeout_s, self._load.report)

    def _output(self, prediction: Any, accept: str) -> Any:
        output_fn = self._hooks.get("output_fn")
        return output_fn(self._context, prediction, accept) if output_fn else codecs.encode(prediction, accept)


def _locate_weights(context: LoadContext) -> Callable[[], Path]:
    """Checks that model_fn's folder is reachable, and returns the function that fetches it."""
    if not context.model.settings.model_id:
        return lambda: Path(context.model.folder or ".")
    from rollserve.handlers.checkpoint.hub import ModelSource

    source = ModelSource(context)
    source.fetch_config()
    return source.fetch_weights


def _refusal(error: Exception) -> Response:
    """The toolkit's clients expect a 400 with the exception's text, whatever went wrong."""
    if not isinstance(error, RequestError):
        logger.error("a hook failed", exc_info=error)
    status = 507 if backend.is_out_of_memory(error) else error.status if isinstance(error, RequestError) else 400
    text = f"{type(error).__name__}: {error}" if isinstance(error, KeyError) or not str(error) else str(error)
    body = {"code": status, "type": "InternalServerException", "message": hide_secrets_in(text)}
    return Response(payloads.to_json(body), status, headers={"Content-Type": JSON})
