"""Tells a model's own code of changes to its adapters, through DJL's hooks."""

import asyncio
import inspect
from collections.abc import Callable, Coroutine
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import msgspec

from rollserve.config.adapters import Adapter
from rollserve.errors import AdapterError
from rollserve.handlers.backend import LoadContext
from rollserve.handlers.user_code.remedies import explained
from rollserve.protocol import ChangeAdapter
from rollserve.worker.djl import calls
from rollserve.worker.djl.api.inputs import Input
from rollserve.worker.djl.api.outputs import Output
from rollserve.worker.djl.asynchronous import AsyncService
from rollserve.worker.djl.wrapped import worker_state
from rollserve.worker.loop import Commit, Service

_HOOKS = {
    "register": "register_adapter",
    "restore": "register_adapter",
    "update": "update_adapter",
    "unregister": "unregister_adapter",
}


class HookInput(Input):
    change: ChangeAdapter


def built_in_hook(inputs: Input) -> Output:
    """Each of a built-in service's three hooks, which a model.py may call from its own."""
    _prepare_built_in(inputs)()
    return Output()


async def built_in_async_hook(inputs: Input) -> Output:
    (await asyncio.to_thread(_prepare_built_in, inputs))()
    return Output()


def _prepare_built_in(inputs: Input) -> Commit:
    """The caller may have changed `src`, as when it has fetched the adapter itself."""
    if not (isinstance(inputs, HookInput) and worker_state.rolling_batch):
        raise AdapterError("Pass the hook's own Input on, after the built-in service has been initialized.")
    change, service, src = inputs.change, worker_state.rolling_batch, inputs.get_property("src")
    adapter = change.adapter
    known = service.adapters.get(adapter.name) if change.action == "update" else None
    if known or src not in (None, adapter.source_folder):
        moved = known or Adapter.at(adapter.name, src, Path(src).absolute())
        adapter = msgspec.structs.replace(moved, id=adapter.id, pin=adapter.pin, preload=adapter.preload)
    return service.prepare_change(msgspec.structs.replace(change, adapter=adapter))


class AdapterHooks:
    """A handler's hook takes the place of the built-in one. With only formatters, the built-in service follows it."""

    def __init__(self, module: ModuleType, service: Service, context: LoadContext, *, is_handler: bool) -> None:
        self._module, self._service, self._context = module, service, context
        self._is_handler = is_handler

    def prepare_change(self, change: ChangeAdapter) -> Commit:
        name = _HOOKS[change.action]
        hook = getattr(self._module, name, None)
        if self._is_handler and not hook and worker_state.rolling_batch:
            hook = built_in_async_hook if isinstance(self._service, AsyncService) else built_in_hook
        if self._is_handler and not hook and name == "register_adapter":
            raise AdapterError(f"{self._module.__file__} has no function register_adapter(inputs). Add one.")
        if not self._is_handler and hook in (built_in_hook, built_in_async_hook):
            hook = None
        follow = None if self._is_handler else self._service.prepare_change(change)
        call = self._begin(hook, self._input(change, name)) if hook else None

        def commit() -> str | None:
            message = _message_of(call(), name) if call else None
            if follow:
                follow()
            return message

        return commit

    def _begin(self, hook: Callable[[Input], Any], inputs: Input) -> Callable[[], Any]:
        """A coroutine runs now, on the handler's event loop. A function runs later, on the handler's thread."""
        if not inspect.iscoroutinefunction(hook) and not isinstance(self._service, AsyncService):
            return partial(self._call, hook, inputs)
        run = self._service.run if isinstance(self._service, AsyncService) else asyncio.run
        result = run(self._call_async(hook, inputs))
        return lambda: result

    def _call(self, hook: Callable[[Input], Any], inputs: Input) -> Any:
        with explained(self._context.model.folder):
            return hook(inputs)

    async def _call_async(self, hook: Callable[[Input], Any], inputs: Input) -> Any:
        with explained(self._context.model.folder):
            return await result if isinstance(result := hook(inputs), Coroutine) else result

    def _input(self, change: ChangeAdapter, function: str) -> Input:
        adapter, inputs = change.adapter, HookInput()
        place = {} if change.action == "unregister" else {"src": adapter.source_folder}
        own = {"name": adapter.name, "alias": change.alias or adapter.name, **place}
        inputs.change, inputs.function_name = change, function
        inputs.properties = calls.base_properties(self._context) | own | {"handler": function}
        flags = {"preload": str(adapter.preload).lower(), "pin": str(adapter.pin).lower()}
        for key, value in (adapter.options | {"name": adapter.name} | place | flags).items():
            inputs.content.add(key, bytearray(value.encode()))
        return inputs


def _message_of(result: Any, hook: str) -> str | None:
    if not isinstance(result, Output):
        return None
    message = None if result.message == "OK" else str(result.message)
    if (status := int(result.code)) >= 300:
        said = calls.to_response(result).body
        detail = said.decode(errors="replace") if isinstance(said, bytes) else ""
        raise AdapterError(" ".join(filter(None, [message, detail])) or f"{hook} refused it.", min(status, 599))
    return message
