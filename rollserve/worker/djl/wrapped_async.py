"""A built-in entrypoint as the service class of DJL's async mode, which a model.py awaits in its own `handle`."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import Any

from rollserve.dialects import sessions
from rollserve.errors import RequestError
from rollserve.protocol import Event
from rollserve.sessions import SESSION_HEADER
from rollserve.worker.djl import calls
from rollserve.worker.djl.api.async_utils import create_non_stream_output
from rollserve.worker.djl.api.inputs import Input
from rollserve.worker.djl.api.outputs import Output
from rollserve.worker.djl.formatted import FormattedGeneration
from rollserve.worker.djl.wrapped import WrappedEntrypoint, merge_events

Stream = AsyncGenerator[Output, None]


class VLLMHandler:
    def __init__(self) -> None:
        self.initialized = False
        self.tokenizer: Any = None
        self._wrapped = WrappedEntrypoint()
        self._last_id = 0
        self._unread: dict[int, deque[Event]] = {}  # for each live request

    async def initialize(self, properties: Mapping[str, Any]) -> None:
        self._wrapped.initialize({**properties, "async_mode": "true"})
        self.tokenizer, self.initialized = self._wrapped.tokenizer, True

    async def inference(self, inputs: Input) -> Output | Stream:
        if not (service := self._wrapped.rolling_batch):
            return self._wrapped.inference(inputs)
        if answer := self._answer_for_session(inputs):
            return answer
        events = self._events(service, inputs)
        if not (first := await anext(events)).is_terminal:
            return _stream(first, events)
        await events.aclose()
        return _output(first)

    async def handle(self, inputs: Input) -> Output | Stream | None:
        if not self.initialized:
            await self.initialize(inputs.get_properties())
        return None if inputs.is_empty() else await self.inference(inputs)

    def _answer_for_session(self, inputs: Input) -> Output | None:
        """Returns None for an inference, if it has a valid session or none."""
        assert self._wrapped.settings
        session_id = inputs.get_property(SESSION_HEADER)
        try:
            if (kind := sessions.request_type(calls.payload_of(inputs))) is None:
                sessions.check(session_id, self._wrapped.settings)
                return None
            body, headers = sessions.answer(kind, session_id, self._wrapped.settings)
        except RequestError as error:
            return create_non_stream_output("", error=str(error), code=424)
        return create_non_stream_output(body.decode(), headers)

    async def _events(self, service: FormattedGeneration, request: Input) -> AsyncGenerator[Event, None]:
        """A request that has nothing to read steps the batch for all of them."""
        rid = self._last_id = self._last_id + 1
        unread = self._unread[rid] = deque(service.add_input(rid, request))
        try:
            while True:
                while unread:
                    yield (event := unread.popleft())
                    if event.is_terminal:
                        return
                for event in service.step():
                    self._unread.get(event.id, deque()).append(event)
                await asyncio.sleep(service.poll_timeout_s() or 0)
        finally:
            del self._unread[rid]
            service.cancel(rid)


vllm_handle = VLLMHandler().handle


async def _stream(first: Event, rest: AsyncGenerator[Event, None]) -> Stream:
    async with aclosing(rest):
        yield _output(first)
        async for event in rest:
            yield _output(event)


def _output(event: Event) -> Output:
    step, headers = merge_events([event])
    output = Output().add(Output.binary_encode(step))
    output.properties.update(headers)
    return output
