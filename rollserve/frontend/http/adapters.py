"""The routes that manage LoRA adapters: DJL's, which SageMaker calls too, and vLLM's."""

import asyncio
from collections.abc import Coroutine, Iterator
from functools import partial
from typing import Any

import msgspec
from aiohttp import web

from rollserve.config.adapters import NAME_RULE, Adapter, is_adapter_name
from rollserve.config.entries import printable
from rollserve.config.kinds import BOOLEAN
from rollserve.config.secrets import shown_location
from rollserve.config.server import ServerSettings
from rollserve.dialects.adapters import base_names
from rollserve.errors import AdapterError, AdapterNotFoundError, BadRequestError, ConflictError
from rollserve.frontend.fleet.adapter_files import Copy, MissingSourceError, locate
from rollserve.frontend.fleet.pool import Pool
from rollserve.frontend.fleet.registry import Registry, in_thread
from rollserve.frontend.http.admission import AdmissionControl
from rollserve.frontend.http.changes import Fields, check_may_change, page_of, read_fields
from rollserve.frontend.http.middleware import json_reply
from rollserve.frontend.http.openapi import Route

_ALIAS_HEADER = "X-Amzn-SageMaker-Adapter-Alias"
_OWN_FIELDS = ("name", "src", "preload", "pin")


class AdapterUpdate(msgspec.Struct, kw_only=True):
    """Each field may also be a query parameter."""

    preload: bool = True
    pin: bool = False


class AdapterRegistration(AdapterUpdate, kw_only=True):
    name: str
    src: str


class UnloadLora(msgspec.Struct):
    lora_name: str


class LoadLora(UnloadLora):
    lora_path: str
    load_inplace: bool = False


class AdapterRoutes:
    def __init__(self, registry: Registry, settings: ServerSettings, admission: AdmissionControl) -> None:
        self._registry, self._settings, self._admission = registry, settings, admission

    def routes(self) -> Iterator[Route]:
        for prefix in ("/adapters", "/models/{model}/adapters"):
            one = prefix + "/{adapter:.+}"
            yield Route("GET", prefix, self._list, "Lists the adapters")
            yield Route("POST", prefix, self._register, "Registers an adapter", (AdapterRegistration,))
            yield Route("POST", f"{one}/update", self._update, "Pins or preloads an adapter", (AdapterUpdate,))
            yield Route("GET", one, self._describe, "Describes an adapter")
            yield Route("DELETE", one, self._unregister, "Removes an adapter")
        yield Route("POST", "/v1/load_lora_adapter", self._load, "vLLM's way to add or replace an adapter", (LoadLora,))
        yield Route("POST", "/v1/unload_lora_adapter", self._unload, "vLLM's way to remove one", (UnloadLora,))

    async def _list(self, request: web.Request) -> web.Response:
        page, more = page_of(sorted(self._pool(request).adapters.table.adapters.items()), request)
        return json_reply({"adapters": [_summary(adapter) for _, adapter in page], **more})

    async def _describe(self, request: web.Request) -> web.Response:
        return json_reply(_summary(self._pool(request).adapters.get(request.match_info["adapter"], _alias(request))))

    async def _register(self, request: web.Request) -> web.Response:
        pool, fields = await self._read(request)
        name, src = fields.required("name"), fields.required("src")
        message = await _to_its_end(self._add(pool, name, src, fields, _alias(request)))
        return _status(fields, message or f"Adapter {_alias(request) or name} registered")

    async def _update(self, request: web.Request) -> web.Response:
        (pool, fields), name = await self._read(request), request.match_info["adapter"]
        message = await _to_its_end(pool.adapters.update(name, partial(_updated, fields), _alias(request)))
        return _status(fields, message or f"Adapter {_alias(request) or name} updated")

    async def _unregister(self, request: web.Request) -> web.Response:
        (pool, fields), name = await self._read(request), request.match_info["adapter"]
        message = await _to_its_end(pool.adapters.unregister(name, _alias(request)))
        return _status(fields, message or f"Adapter {_alias(request) or name} unregistered")

    async def _load(self, request: web.Request) -> web.Response:
        pool, fields = await self._read(request)
        name, src = fields.required("lora_name"), fields.required("lora_path")
        may_replace = fields.value("load_inplace", BOOLEAN, False)
        try:
            await _to_its_end(self._add(pool, name, src, Fields({}), None, may_replace=may_replace))
        except ConflictError as error:
            raise BadRequestError(f"The adapter {name} is loaded already. Set load_inplace to replace it.") from error
        except MissingSourceError as error:
            raise AdapterNotFoundError(str(error)) from error
        except AdapterError as error:
            raise AdapterError(str(error), 500) from error
        return web.Response(text=f"Success: LoRA adapter '{name}' added successfully.")

    async def _unload(self, request: web.Request) -> web.Response:
        pool, fields = await self._read(request)
        await _to_its_end(pool.adapters.unregister(name := fields.required("lora_name"), None))
        return web.Response(text=f"Success: LoRA adapter '{name}' removed successfully.")

    async def _add(
        self, pool: Pool, name: str, src: str, fields: Fields, alias: str | None, *, may_replace: bool = False
    ) -> str:
        if not is_adapter_name(name):
            raise BadRequestError(f"An adapter's name may have up to 256 {NAME_RULE}.")
        if name in base_names(pool.model):
            raise BadRequestError(f"{name} means the base model. Choose another name for the adapter.")
        if not may_replace:
            pool.adapters.require_new(name, alias)
        is_copied = pool.abilities.generates  # Otherwise a handler reads the adapter, from `src` itself.

        def fetch() -> tuple[Adapter, Copy | None]:
            adapter = _with_fields(locate(name, src, pool.model.folder, self._settings.model_url_pattern), fields)
            copy = Copy(adapter) if is_copied else None
            return copy.adapter if copy else adapter, copy

        adapter, copy = await in_thread(fetch)
        try:
            return await pool.adapters.register(adapter, copy, alias, may_replace=may_replace)
        except Exception:
            if copy:  # The traceback would keep it until the next collection of garbage.
                copy.remove()
            raise

    async def _read(self, request: web.Request) -> tuple[Pool, Fields]:
        is_sagemakers = request.path.startswith("/adapters")
        check_may_change(request, self._settings, is_open=is_sagemakers and self._settings.open_adapter_routes)
        return self._pool(request), await read_fields(request, self._admission)

    def _pool(self, request: web.Request) -> Pool:
        name = request.match_info.get("model") or request.query.get("model_name")
        models = self._registry.select(name, request.query.get("model_version"))
        if not name:
            models = [model for model in models if model.is_from_startup] or models
        if len(models) > 1:
            raise BadRequestError(
                f"The adapter could be for {' or '.join(model.pool.model.label for model in models)}. Use "
                "/models/NAME/adapters, or the query parameters model_name and model_version."
            )
        pool = models[0].pool
        _ = pool.abilities  # raises unless it is ready
        if not pool.model.settings.has_adapters:
            raise BadRequestError(f"LoRA is not enabled. Set option.enable_lora=true for {pool.model.label}.")
        return pool


async def _to_its_end(change: Coroutine[Any, Any, str]) -> str:
    """A client that leaves must not leave the workers with different adapters."""
    task = asyncio.ensure_future(change)
    task.add_done_callback(lambda _: task.cancelled() or task.exception())  # Nobody may be left to ask for it.
    return await asyncio.shield(task)


def _alias(request: web.Request) -> str | None:
    return printable(request.headers.get(_ALIAS_HEADER, "")) or None


def _with_fields(adapter: Adapter, fields: Fields) -> Adapter:
    preload, pin = fields.value("preload", BOOLEAN, adapter.preload), fields.value("pin", BOOLEAN, adapter.pin)
    if pin and not preload:
        raise AdapterError("An adapter cannot be pinned without being loaded. Leave out preload=false.")
    options = adapter.options | {name: value for name, value in fields.given.items() if name not in _OWN_FIELDS}
    return msgspec.structs.replace(adapter, preload=preload, pin=pin, options=options)


def _updated(fields: Fields, adapter: Adapter) -> Adapter:
    if shown_location(fields.given.get("src", adapter.src)) != adapter.src:
        raise AdapterError("An update cannot change src. Call /v1/load_lora_adapter with load_inplace instead.")
    if (updated := _with_fields(adapter, fields)).pin < adapter.pin:
        raise AdapterError("An update cannot unpin an adapter. Unregister it, and register it again.")
    return updated


def _summary(adapter: Adapter) -> dict[str, object]:
    return {name: getattr(adapter, name) for name in _OWN_FIELDS}


def _status(fields: Fields, text: str) -> web.Response:
    """DJL's clients send a query and read JSON. AWS's library sends a JSON body and reads plain text."""
    return web.Response(text=text) if fields.has_body else json_reply({"status": text})
