"""Runs a request through a script's hooks, and through the toolkit's defaults for those that it leaves out."""

import inspect
import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, cast

from rollserve.bodies import payloads
from rollserve.bodies.payloads import CSV, JSON, JSON_LINES, Payload
from rollserve.config.secrets import hide_secrets_in
from rollserve.errors import InvalidRequestError, RequestError, panics_as_errors
from rollserve.handlers.backend import LoadContext, Response, as_bytes, is_out_of_memory
from rollserve.handlers.sagemaker import codecs
from rollserve.handlers.sagemaker.context import Context
from rollserve.handlers.sagemaker.hooks import Hook, with_content_type
from rollserve.handlers.steps import Steps, run
from rollserve.handlers.user_code.remedies import explained
from rollserve.protocol import Invocation

logger = logging.getLogger(__name__)


class Transformer:
    def __init__(self, hooks: dict[str, Hook], context: Context, model: Any, load: LoadContext) -> None:
        self._hooks, self._context, self._model, self._load = hooks, context, model, load

    def handle(self, invocations: list[Invocation]) -> list[Response]:
        return [run(self.steps(invocation, is_timed=True)) for invocation in invocations]

    def steps(self, invocation: Invocation, *, is_timed: bool = False) -> Steps[Response]:
        """Only without hooks may the steps of several requests take turns, since hooks share one context."""
        response = Response()
        self._context.begin(invocation, response)
        try:
            with self._running(is_timed=is_timed):
                result, content_type = yield from self._transform(invocation)
                if isinstance(result, Iterator):
                    # The status and the headers are not settled until the first chunk is made.
                    first = next(chunks := _chunks(result), b"")
                    response.body = self._stream(first, chunks, invocation, response)
                else:
                    response.body = as_bytes(result)
        except Exception as error:
            return self._refusal(error)
        response.headers = {"Content-Type": content_type} | response.headers
        return response

    def _stream(
        self, chunk: bytes | None, rest: Iterator[bytes], invocation: Invocation, response: Response
    ) -> Iterator[bytes]:
        """The streams of a batch take turns, so each tells the context whose turn it is."""
        try:
            while chunk is not None:
                yield chunk
                self._context.begin(invocation, response)
                with self._running():
                    chunk = next(rest, None)
        except Exception as error:  # The message of this error becomes the stream's last line.
            raise InvalidRequestError(as_bytes(self._refusal(error).body).decode()) from error

    def _transform(self, invocation: Invocation) -> Steps[tuple[Any, str]]:
        content_type, accept = invocation.header("Content-Type") or JSON, invocation.header("Accept") or JSON
        if "*/*" in accept or ("," in accept and not self._hooks.keys() & {"output_fn", "transform_fn"}):
            accept = payloads.preferred(accept, (*codecs.WRITABLE, JSON_LINES), JSON)
        payload = Payload(invocation.body, content_type)
        if self._hooks.keys() & {"input_fn", "transform_fn"}:
            data = payload.text() if content_type in (JSON, CSV) else payload.body
            if transform_fn := self._hooks.get("transform_fn"):
                return with_content_type(transform_fn(self._context, self._model, data, content_type, accept), accept)
            parsed = self._hooks["input_fn"](self._context, data, content_type)
        elif payload.media_type in (JSON, JSON_LINES):
            (line, parsed), *_ = records = payload.records()
            if line:
                lines = []
                for _, record in records:
                    lines.append(self._result_line((yield from self._predict(record))))
                return b"".join(lines), JSON_LINES
        else:
            parsed = codecs.decode(payload.body, content_type)
        return self._output((yield from self._predict(parsed)), accept)

    def _result_line(self, prediction: Any) -> bytes:
        """Batch transform matches results to records by their lines, so a stream becomes one list."""
        result, _ = self._output(prediction, JSON)
        if isinstance(result, Iterator):
            return b"[%b]\n" % b",".join(b"".join(_chunks(result)).splitlines())
        return codecs.as_line(result)

    def _predict(self, data: Any) -> Steps[Any]:
        if predict_fn := self._hooks.get("predict_fn"):
            return predict_fn(self._context, data, self._model)
        if not isinstance(data, dict):
            data = {"inputs": data}
        parameters = data.pop("parameters", None) or {}
        inputs = data.get("inputs", data)
        if self._is_built_in:
            return (yield from self._model.steps(inputs, parameters))
        if not self._is_pipeline:
            return self._model(inputs, **parameters)
        from rollserve.handlers.huggingface.calls import call_pipeline

        return call_pipeline(self._model, inputs, parameters)

    def _output(self, prediction: Any, accept: str) -> tuple[Any, str]:
        if output_fn := self._hooks.get("output_fn"):
            return self._custom_output(output_fn, prediction, accept)
        media_type = Payload(b"", accept).media_type
        if isinstance(prediction, Iterator):
            if media_type in (JSON, JSON_LINES):
                return (payloads.to_json(item) + b"\n" for item in prediction), JSON_LINES
            prediction = list(prediction)
        if media_type == JSON_LINES:
            return payloads.to_json(prediction) + b"\n", accept
        return codecs.encode(prediction, accept, line_end="\r\n" if self._is_toolkit else "\n"), accept

    def _custom_output(self, output_fn: Hook, prediction: Any, accept: str) -> tuple[Any, str]:
        """output_fn gets a generator whole, as in the toolkit. If it leaves that unread, it gets each item in turn."""
        try:
            result, content_type = with_content_type(output_fn(self._context, prediction, accept), accept)
        except Exception:
            if not _is_unread(prediction):
                raise
        else:
            if isinstance(result, Iterator) or not _is_unread(prediction):
                return result, content_type
        lines = (
            codecs.as_line(with_content_type(output_fn(self._context, item, accept), accept)[0]) for item in prediction
        )
        return lines, JSON_LINES if accept == JSON else accept

    @property
    def _is_pipeline(self) -> bool:
        return all(hasattr(self._model, name) for name in ("task", "preprocess", "model", "tokenizer"))

    @property
    def _is_built_in(self) -> bool:
        """Whether the model is one of our own TextModels."""
        return "model_fn" not in self._hooks and hasattr(self._model, "step_tokens")

    @property
    def _is_toolkit(self) -> bool:
        return self._load.model.settings.container.answers_as_pipelines

    @contextmanager
    def _running(self, *, is_timed: bool = True) -> Iterator[None]:
        with panics_as_errors(), explained(self._load.model.folder), self._time_limit() if is_timed else nullcontext():
            yield

    def _time_limit(self) -> AbstractContextManager[None]:
        limit = self._load.model.settings.predict_timeout_s, self._load.report
        if self._is_built_in:
            return cast(AbstractContextManager[None], self._model.time_limit(*limit))
        if not self._is_pipeline:
            return nullcontext()
        from rollserve.handlers.huggingface.costs import time_limit

        return time_limit(self._model.model, *limit)

    def _refusal(self, error: Exception) -> Response:
        """The toolkit's clients expect the exception's text, whatever went wrong."""
        if not isinstance(error, RequestError):
            logger.error("a hook failed", exc_info=error)
        text = f"{type(error).__name__}: {error}" if isinstance(error, KeyError) or not str(error) else str(error)
        status = 507 if is_out_of_memory(error) else error.status if isinstance(error, RequestError) else 400
        if any(kind.__name__ == "BaseInferenceToolkitError" for kind in type(error).__mro__):  # ours or the real one
            status, text = vars(error).get("status_code", status), str(vars(error).get("message", text))
        status = 400 if self._is_toolkit else status
        body = {"code": status, "type": "InternalServerException", "message": hide_secrets_in(text)}
        return Response(payloads.to_json(body), status, headers={"Content-Type": JSON})


def _chunks(items: Iterator[Any]) -> Iterator[bytes]:
    """Text and bytes are sent as they are, and anything else as a line of JSON."""
    return (as_bytes(item) if isinstance(item, str | bytes | bytearray) else codecs.as_line(item) for item in items)


def _is_unread(prediction: Any) -> bool:
    return inspect.isgenerator(prediction) and inspect.getgeneratorstate(prediction) == inspect.GEN_CREATED
