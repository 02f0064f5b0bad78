"""Handlers that answer in one call."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from djl_python._runtime import calls
from djl_python._runtime.formatters import call_with, marked
from djl_python.encode_decode import decode, encode
from djl_python.inputs import Input
from djl_python.outputs import Output
from rollserve.handlers.backend import LoadContext, Response
from rollserve.payloads import CSV, Payload
from rollserve.protocol import Invocation


class PlainHandler:
    def __init__(self, call: Callable[[Input], Any], context: LoadContext) -> None:
        self._call = call
        self._base = calls.base_properties(context)

    def handle(self, invocations: list[Invocation]) -> list[Response]:
        """As in DJL, a lone request arrives unbatched."""
        if len(invocations) > 1 and any(invocation.function for invocation in invocations):
            return [response for invocation in invocations for response in self.handle([invocation])]
        try:
            if len(invocations) == 1:
                return [calls.to_response(self._call(calls.to_input(invocations[0], self._base)))]
            batch = calls.batch_of([calls.to_input(invocation, {}) for invocation in invocations], self._base)
            return calls.split_batch(self._call(batch), len(invocations))
        except Exception as error:
            return [Response.for_exception(error)] * len(invocations)


def tabular_handle(module: ModuleType, context: LoadContext) -> Callable[[Input], Output | None]:
    """A `handle` made of the decorated functions that DJL's sklearn and xgboost handlers take."""
    initialize, read, predict, write = (
        marked(module, role) for role in ("init_handler", "input_formatter", "prediction_handler", "output_formatter")
    )
    assert initialize
    model = call_with(initialize, context.model.folder)

    def answer(request: Input, output: Output) -> None:
        features = call_with(read, request) if read else _features(request)
        result = call_with(predict, features, model) if predict else model.predict(features)
        if write:
            output.add(write(result))
        elif Payload(b"", request.get_property("Accept")).media_type == CSV:
            encode(output, result.tolist() if hasattr(result, "tolist") else result, CSV)
        else:
            encode(output, {"predictions": result}, None)

    def handle(inputs: Input) -> Output | None:
        if inputs.is_empty():
            return None
        output = Output()
        for request in inputs.get_batches():
            answer(request, output)
        return output

    return handle


def _features(request: Input) -> Any:
    import numpy as np

    content_type = request.get_property("Content-Type")
    if Payload(b"", content_type).media_type == CSV:
        return np.loadtxt(request.get_as_string().splitlines(), delimiter=",", ndmin=2)
    body = decode(request, content_type)
    return np.atleast_2d(body["inputs"] if isinstance(body, dict) else body)
