"""Handlers that answer in one call."""

from collections.abc import Callable
from typing import Any

from rollserve.errors import panics_as_errors
from rollserve.handlers.backend import LoadContext, Response
from rollserve.protocol import Invocation
from rollserve.worker.djl import calls
from rollserve.worker.djl.api.inputs import Input


class PlainHandler:
    def __init__(self, call: Callable[[Input], Any], context: LoadContext) -> None:
        self._call = call
        self._base = calls.base_properties(context)

    def handle(self, invocations: list[Invocation]) -> list[Response]:
        """As in DJL, a lone request arrives unbatched."""
        if len(invocations) > 1 and any(invocation.function for invocation in invocations):
            return [response for invocation in invocations for response in self.handle([invocation])]
        requests = [calls.to_input_or_refusal(invocation, self._base) for invocation in invocations]
        responses = iter(self._answer([request for request in requests if isinstance(request, Input)]))
        return [next(responses) if isinstance(request, Input) else request for request in requests]

    def _answer(self, requests: list[Input]) -> list[Response]:
        if not requests:
            return []
        try:
            with panics_as_errors():
                if len(requests) == 1:
                    return [calls.to_response(self._call(requests[0]))]
                return calls.split_batch(self._call(calls.batch_of(requests, self._base)), len(requests))
        except Exception as error:
            return [Response.for_exception(error)] * len(requests)
