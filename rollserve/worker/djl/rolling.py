"""The service for a `handle` that drives its own rolling batch: it is called once a step with every live request."""

import secrets
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rollserve.errors import panics_as_errors
from rollserve.handlers.backend import LoadContext, Response
from rollserve.protocol import Event, Failure, Invoke, Ready, Reply
from rollserve.worker.djl import calls
from rollserve.worker.djl.api.inputs import Input
from rollserve.worker.loop import Service

_NOT_ROLLING = (
    "In a rolling batch, the handler must add Output.binary_encode({'data': ..., 'last': ...}) for each "
    "request. If it answers in one call, set option.rolling_batch=disable."
)


@dataclass
class _Live:
    request: Input
    has_started: bool = False


class RollingService(Service):
    """The handler knows requests only by their position, so a cancelled one stays in the batch until it finishes.
    Its `cancelled` property tells the built-in services to finish it at once."""

    def __init__(self, call: Callable[[Input], Any], context: LoadContext) -> None:
        self.ready = Ready(context.model.settings.max_sequences, invokes=True)
        self._call = call
        self._base = calls.base_properties(context)
        self._waiting: OrderedDict[int, Invoke] = OrderedDict()
        self._live: dict[int, _Live] = {}
        self._needs_reset = False

    def add(self, prepared: Invoke) -> list[Event]:
        self._waiting[prepared.id] = prepared
        return []

    def cancel(self, rid: int) -> list[Event]:
        if live := self._live.get(rid):
            live.request.properties["cancelled"] = "true"
        return [Reply(rid)] if self._waiting.pop(rid, None) else []

    def poll_timeout_s(self) -> float | None:
        return 0 if self._waiting or self._live else None

    def step(self) -> list[Event]:
        refusals: list[Event] = []
        while self._waiting and len(self._live) < self.ready.capacity:
            rid, invoke = self._waiting.popitem(last=False)
            if isinstance(request := calls.to_input_or_refusal(invoke.invocation, {}), Response):
                refusals.append(request.reply(rid))
                continue
            request.content.add("seed", bytearray(str(secrets.randbits(31)).encode()))
            self._live[rid] = _Live(request)
        return refusals + (self._step_batch() if self._live else [])

    def _step_batch(self) -> list[Event]:
        reset = {"reset_rollingbatch": "true"} if self._needs_reset else {}
        batch = calls.batch_of([live.request for live in self._live.values()], self._base | reset)
        try:
            with panics_as_errors():
                responses = calls.split_batch(self._call(batch), len(self._live))
        except Exception as error:
            responses = [Response.for_exception(error)] * len(self._live)
        self._needs_reset = any(response.status >= 300 for response in responses)
        events = [self._event(rid, response) for rid, response in zip(list(self._live), responses, strict=True)]
        return [event for event in events if event]

    def _event(self, rid: int, response: Response) -> Event | None:
        live = self._live[rid]
        try:
            event = calls.step_event(rid, response, live.has_started)
        except ValueError:
            event = Failure(rid, _NOT_ROLLING)
        if event and event.is_terminal:
            del self._live[rid]
        elif event and not live.has_started:
            live.has_started = True
            live.request.content.keys[:], live.request.content.values[:] = ["data"], [bytearray()]
        return event
