"""Handlers that answer in one call."""

import csv
import io
from collections.abc import Callable
from types import ModuleType
from typing import Any

from rollserve.bodies.payloads import CSV, JSON, Payload, preferred
from rollserve.errors import InvalidRequestError, panics_as_errors
from rollserve.handlers.backend import LoadContext, Response
from rollserve.protocol import Invocation
from rollserve.worker.djl import calls
from rollserve.worker.djl.api.encode_decode import decode, encode
from rollserve.worker.djl.api.inputs import Input
from rollserve.worker.djl.api.outputs import Output
from rollserve.worker.djl.formatters import call_with, marked


class _Responses(list[Response]):
    """tabular_handle's result for a batch. An Output would give every request the same status."""


class PlainHandler:
    def __init__(self, call: Callable[[Input], Any], context: LoadContext) -> None:
        self._call = call
        self._base = calls.base_properties(context)

    def handle(self, invocations: list[Invocation]) -> list[Response]:
        """As in DJL, a lone request arrives unbatched."""
        if len(invocations) > 1 and any(invocation.function for invocation in invocations):
            return [response for invocation in invocations for response in self.handle([invocation])]
        requests = [calls.to_input_or_refusal(invocation) for invocation in invocations]
        responses = iter(self._answer([request for request in requests if isinstance(request, Input)]))
        return [next(responses) if isinstance(request, Input) else request for request in requests]

    def _answer(self, requests: list[Input]) -> list[Response]:
        if not requests:
            return []
        try:
            with panics_as_errors():
                if len(requests) == 1:
                    requests[0].properties = self._base | requests[0].properties
                    requests[0].function_name = requests[0].properties["handler"]
                    return [calls.to_response(self._call(requests[0]))]
                result = self._call(calls.batch_of(requests, self._base))
                return result if isinstance(result, _Responses) else calls.split_batch(result, len(requests))
        except Exception as error:
            return [Response.for_exception(error)] * len(requests)


def tabular_handle(module: ModuleType, context: LoadContext) -> Callable[[Input], Output | _Responses | None]:
    """Builds a `handle` from the decorated functions that DJL's sklearn and xgboost handlers take."""
    initialize, read, predict, write = (
        marked(module, role) for role in ("init_handler", "input_formatter", "prediction_handler", "output_formatter")
    )
    assert initialize
    model = call_with(initialize, context.model.folder)

    def answer(request: Input) -> Output:
        output = Output()
        features = call_with(read, request) if read else _features(request)
        result = call_with(predict, features, model) if predict else model.predict(features)
        if write:
            output.add(write(result))
        elif preferred(request.get_property("Accept"), (JSON, CSV), JSON) == CSV:
            encode(output, result.tolist() if hasattr(result, "tolist") else result, CSV)
        else:
            encode(output, {"predictions": result}, None)
        return output

    def respond(request: Input) -> Response:
        try:
            return calls.to_response(answer(request))
        except Exception as error:
            return Response.for_exception(error)

    def handle(inputs: Input) -> Output | _Responses | None:
        if inputs.is_empty():
            return None
        return _Responses(map(respond, inputs.get_batches())) if inputs.is_batch() else answer(inputs)

    return handle


def _features(request: Input) -> Any:
    import numpy as np

    content_type = request.get_property("Content-Type")
    payload = Payload(bytes(request.get_as_bytes()), content_type)
    if payload.media_type == CSV:
        return np.array(_csv_numbers(payload.text()))
    body = decode(request, content_type)
    return np.atleast_2d(body["inputs"] if isinstance(body, dict) else body)


def _csv_numbers(text: str) -> list[list[float]]:
    """numpy's readers would skip a row that starts with a spreadsheet's #N/A, and so shift every later prediction."""
    delimiter = next((mark for mark in ";,\t" if mark in text), ",")
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    rows: list[list[float]] = []
    for cells in reader:
        if not any(map(str.strip, cells)):
            continue
        where = f"Line {reader.line_num} of the CSV"
        try:
            rows.append(list(map(float, cells)))
        except ValueError as error:
            raise InvalidRequestError(
                f"{where}: {str(error)[:100]}. Send only numbers such as 1200.5, with no header, and nan for a gap."
            ) from error
        if len(cells) != len(rows[0]):
            raise InvalidRequestError(f"{where} has {len(cells)} fields, and the first row has {len(rows[0])}.")
    if not rows:
        raise InvalidRequestError("The CSV has no rows.")
    return rows
