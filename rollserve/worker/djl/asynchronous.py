"""The service for `async def handle`: each request is a task on the handler's event loop."""

import asyncio
import contextlib
import inspect
import logging
import threading
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any

import msgspec

from rollserve.engine.interface import Usage
from rollserve.errors import StartupError
from rollserve.handlers.backend import LoadContext, Response, is_out_of_memory
from rollserve.logs import about
from rollserve.protocol import EMBED, ChangeAdapter, Event, Generate, Invocation, Invoke, Ready, Reply, Step
from rollserve.worker.djl import calls
from rollserve.worker.djl.api.inputs import Input
from rollserve.worker.loop import Commit, Loop, Service

logger = logging.getLogger("rollserve.djl")


class _Declined(Invoke):
    """A request that goes to the fallback because the handler returned None."""


@dataclass
class _ForFallback:
    prepared: Any


@dataclass
class _Running:
    invocation: Invocation
    task: "asyncio.Future[None] | None" = None
    has_started: bool = False
    is_cancelled: bool = False  # by the front-end


class AsyncService(Service):
    """The fallback is the built-in service behind the handler. It runs on the worker's loop, and serves the requests
    that the handler declines and the routes that it is never asked about."""

    def __init__(
        self, call: Callable[[Input], Any], context: LoadContext, load_fallback: Callable[[], Service] | None = None
    ) -> None:
        self._call = call
        self._context = context
        self._load_fallback = load_fallback
        self._fallback: Service | None = None
        self._base = calls.base_properties(context)
        self._events = asyncio.new_event_loop()
        self._running: dict[int, _Running] = {}  # touched only on the event loop

    def start(self, loop: Loop) -> None:
        self._loop = loop
        if self._warm_up() and self._load_fallback:
            self._fallback = self._load_fallback()
            self._fallback.start(loop)
        self.ready = msgspec.structs.replace(
            self._fallback.ready if self._fallback else Ready(0),
            capacity=self._context.model.settings.max_sequences,
            invokes=True,
            is_sequential=False,
        )
        threading.Thread(target=self._run_events, name="handler", daemon=True).start()

    def _warm_up(self) -> bool:
        """Returns whether the fallback is wanted.

        Recent DJL loads it only if the handler declines this call. Its handlers often take the call for a request and
        fail on it, which DJL overlooks.
        """
        self._context.report("loading in the handler's warm-up call")
        call = self._call(calls.input_with(calls.warm_up_properties(self._context)))
        if not (self._load_fallback and self._context.model.settings.container.is_async_by_default):
            calls.check_warm_up(self._events.run_until_complete(call))
            return True
        try:
            return self._events.run_until_complete(call) is None
        except Exception as error:
            if isinstance(error, StartupError) or is_out_of_memory(error):
                raise
            logger.warning("the handler failed on its warm-up call, which has no body; it still serves", exc_info=error)
            return False

    def prepare(self, request: Generate | Invoke) -> Any:
        is_for_handler = type(request) is Invoke and request.invocation.function != EMBED
        return request if is_for_handler or not self._fallback else _ForFallback(self._fallback.prepare(request))

    def prepare_change(self, change: ChangeAdapter) -> Commit:
        return self._fallback.prepare_change(change) if self._fallback else lambda: None

    def run(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        """Runs it on the handler's event loop, and waits."""
        return asyncio.run_coroutine_threadsafe(coroutine, self._events).result()

    def add(self, prepared: Invoke | _ForFallback) -> list[Event]:
        if isinstance(prepared, _ForFallback):
            assert self._fallback
            return self._fallback.add(prepared.prepared)
        self._events.call_soon_threadsafe(self._begin, prepared.id, prepared.invocation)
        return []

    def cancel(self, rid: int) -> list[Event]:
        self._events.call_soon_threadsafe(self._cancel_task, rid)
        return self._fallback.cancel(rid) if self._fallback else []

    def poll_timeout_s(self) -> float | None:
        return self._fallback.poll_timeout_s() if self._fallback else None

    def step(self) -> list[Event]:
        return self._fallback.step() if self._fallback else []

    def when_free(self, callback: Callable[[], None]) -> None:
        self._events.call_soon_threadsafe(callback)

    def usage(self) -> Usage | None:
        return self._fallback.usage() if self._fallback else None

    def close(self) -> None:
        if self._fallback:
            self._fallback.close()

    def _run_events(self) -> None:
        """The event loop stops if one of the handler's own tasks calls sys.exit(), and every request would hang."""
        while True:
            with contextlib.suppress(SystemExit, KeyboardInterrupt):
                self._events.run_forever()

    def _begin(self, rid: int, invocation: Invocation) -> None:
        running = self._running[rid] = _Running(invocation)
        with about(invocation.request_id):  # The task copies this logging context.
            running.task = self._events.create_task(self._serve(rid, running))
        running.task.add_done_callback(lambda _: self._send(Reply(rid)))  # This ends a stream, or a cancelled request.

    def _cancel_task(self, rid: int) -> None:
        if (running := self._running.get(rid)) and running.task:
            running.is_cancelled = True
            running.task.cancel()

    async def _serve(self, rid: int, running: _Running) -> None:
        limit_s = self._context.model.settings.predict_timeout_s
        try:
            async with asyncio.timeout(limit_s) as deadline:
                result = await self._call(calls.to_input(running.invocation, self._base))
                if result is None and self._fallback:
                    del self._running[rid]
                    self._loop.receive(_Declined(rid, running.invocation))
                elif inspect.isasyncgen(result):
                    async with contextlib.aclosing(result):
                        async for output in result:
                            deadline.reschedule(self._events.time() + limit_s)
                            self._answer(rid, running, calls.to_response(output), is_whole=False)
                else:
                    self._answer(rid, running, calls.to_response(result), is_whole=True)
        except BaseException as error:
            if running.is_cancelled:
                return
            if deadline.expired():
                response = Response.error(f"The handler gave nothing for {limit_s:g} s (option.predict_timeout).", 503)
            else:
                response = Response.for_exception(error)
            self._answer(rid, running, response, is_whole=True)

    def _answer(self, rid: int, running: _Running, response: Response, *, is_whole: bool) -> None:
        event: Event | None
        try:
            event = calls.step_event(rid, response, running.has_started)
        except ValueError:  # The body is not from binary_encode(), so it is sent as it is.
            body = response.body if isinstance(response.body, bytes) else b"".join(response.body)
            event = Reply(rid, body, is_whole, response.status, response.reason, response.headers)
        if event:
            running.has_started = True
            self._send(event)

    def _send(self, event: Event) -> None:
        if event.id in self._running:
            if event.is_terminal:
                del self._running[event.id]
            self._loop.send(Step([event]))
