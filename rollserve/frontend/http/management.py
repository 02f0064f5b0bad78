"""DJL's management routes, which are also those of SageMaker's multi-model mode."""

import asyncio
import dataclasses
import re
from collections.abc import Iterator
from datetime import UTC, datetime

import msgspec
from aiohttp import web

from rollserve import host
from rollserve.config import kinds
from rollserve.config.entries import Entry
from rollserve.config.secrets import shown_location
from rollserve.config.server import ServerSettings
from rollserve.config.specs import ModelSpec, is_name, locate
from rollserve.errors import (
    BadRequestError,
    ForbiddenError,
    InsufficientMemoryError,
    OutOfMemoryError,
    StartupError,
)
from rollserve.frontend.fleet.pool import Group
from rollserve.frontend.fleet.registry import Model, Registry
from rollserve.frontend.http.admission import AdmissionControl
from rollserve.frontend.http.changes import Fields, check_may_change, page_of, read_fields
from rollserve.frontend.http.middleware import json_reply
from rollserve.frontend.http.openapi import Route

_SETTING_FIELDS = {
    **{name: name for name in ("engine", "batch_size", "max_batch_delay", "job_queue_size", "max_idle_time")},
    "device": "load_on_devices",
    "min_worker": "minWorkers",
    "max_worker": "maxWorkers",
}
_STATUSES = {"Healthy": "READY", "Unhealthy": "READY", "PENDING": "PENDING", "FAILED": "FAILED"}


class Scaling(msgspec.Struct, kw_only=True):
    """Each field may also be a query parameter."""

    min_worker: int | None = None
    max_worker: int | None = None
    device: str | None = None


class Registration(Scaling, kw_only=True):
    url: str
    model_name: str | None = None
    model_version: str | None = None
    engine: str | None = None
    batch_size: int | None = None
    max_batch_delay: int | None = None
    job_queue_size: int | None = None
    max_idle_time: int | None = None
    synchronous: bool = True


class Management:
    def __init__(self, registry: Registry, settings: ServerSettings, admission: AdmissionControl) -> None:
        self._admission = admission
        self._registry = registry
        self._settings = settings

    def routes(self) -> Iterator[Route]:
        yield Route("GET", "/models", self._list, "Lists the models")
        yield Route("POST", "/models", self._register, "Loads a model", (Registration,))
        for path in ("/models/{model}", "/models/{model}/{version}"):
            yield Route("GET", path, self._describe, "Describes a model and its workers")
            yield Route("PUT", path, self._scale, "Scales a model's workers", (Scaling,))
            yield Route("DELETE", path, self._unregister, "Unloads a model")

    async def _list(self, request: web.Request) -> web.Response:
        page, more = page_of(sorted(self._registry.models, key=lambda model: model.pool.model.label), request)
        return json_reply({**more, "models": [_summary(model) | _version(model) for model in page]})

    async def _describe(self, request: web.Request) -> web.Response:
        models = self._named(request)
        if self._settings.multi_model:  # SageMaker's contract has one object here
            return json_reply(_summary(models[0]))
        return json_reply([{"workflowName": m.spec.name, **_version(m), "models": [_details(m)]} for m in models])

    async def _register(self, request: web.Request) -> web.Response:
        fields = await self._read_change(request)
        is_synchronous = fields.value("synchronous", kinds.BOOLEAN, True)
        try:
            model = self._registry.add(self._spec(fields))
        except StartupError as error:
            self._registry.note_failure(fields.given.get("model_name") or shown_location(fields.given["url"]), error)
            raise BadRequestError(str(error)) from error
        label, settings = model.pool.model.label, model.pool.model.settings
        try:
            needed_mb = settings.required_memory_mb + settings.reserved_memory_mb
            if (free_mb := host.available_memory() >> 20) < needed_mb:
                raise OutOfMemoryError(
                    f"{free_mb} MB of memory are free, and required_memory_mb plus reserved_memory_mb is {needed_mb}. "
                    "Unload another model."
                )
            if not is_synchronous:
                return json_reply({"status": f'Model "{label}" registration scheduled.'}, 202)
            await model.loaded()
        except StartupError as error:
            self._registry.note_failure(label, error)
            await asyncio.shield(self._registry.remove(model))
            kind = InsufficientMemoryError if isinstance(error, OutOfMemoryError) else BadRequestError
            raise kind(f"{label} failed to load: {error}") from error
        return json_reply({"status": f'Model "{label}" registered.'})

    async def _scale(self, request: web.Request) -> web.Response:
        fields = await self._read_change(request)
        device = fields.given.get("device")
        changes = []
        for model in self._named(request):
            _ = model.pool.abilities  # raises unless it is ready
            groups = [group for group in model.pool.groups if device in (None, "*", _device_name(group))]
            if not groups:
                names = ", ".join(map(_device_name, model.pool.groups))
                raise BadRequestError(f"{model.pool.model.label} has no workers on that device. It is on: {names}.")
            changes += [(group, *_bounds(fields, group)) for group in groups]
        for group, fewest, most in changes:
            group.min_workers, group.max_workers, group.was_scaled = fewest, most, True
        return json_reply({"status": f'Model "{request.match_info["model"]}" scaled to {fewest} to {most} workers.'})

    async def _unregister(self, request: web.Request) -> web.Response:
        check_may_change(request, self._settings)
        await asyncio.shield(asyncio.gather(*map(self._registry.remove, self._named(request))))
        return json_reply({"status": f'Model "{request.match_info["model"]}" unregistered.'})

    def _named(self, request: web.Request) -> list[Model]:
        return self._registry.select(request.match_info["model"], request.match_info.get("version"))

    def _spec(self, fields: Fields) -> ModelSpec:
        url, name, version = (fields.given.get(key) for key in ("url", "model_name", "model_version"))
        if not url:
            raise BadRequestError("url is required: the model's folder, archive, URL or Hub id.")
        if not all(is_name(text) for text in (name, version) if text):
            raise BadRequestError("model_name and model_version may have only letters, digits, '_', '.' and '-'.")
        spec = locate(url, Entry("url", url, "the request"))
        pattern = self._settings.model_url_pattern
        if not spec.is_local and not (pattern and re.fullmatch(pattern, url)):
            raise ForbiddenError(
                "That is no folder or archive on the server, and a remote model may be registered only if its url "
                "matches model_url_pattern (SERVING_MODEL_URL_PATTERN)."
            )
        given = [Entry(key, fields.given.get(field, ""), "the request") for field, key in _SETTING_FIELDS.items()]
        return dataclasses.replace(spec, name=name or spec.name, version=version, overrides=(*given, *spec.overrides))

    async def _read_change(self, request: web.Request) -> Fields:
        check_may_change(request, self._settings)
        return await read_fields(request, self._admission)


def _bounds(fields: Fields, group: Group) -> tuple[int, int]:
    """Returns the new minimum and maximum. An omitted one changes only if it conflicts with the given one."""
    fewest, most = (fields.value(name, kinds.integer(1, 1024), None) for name in ("min_worker", "max_worker"))
    if fewest and most and most < fewest:
        raise BadRequestError("max_worker must be at least min_worker.")
    return fewest or min(group.min_workers, most or group.min_workers), most or max(group.max_workers, fewest or 0)


def _device_name(group: Group) -> str:
    return group.devices[0] if group.devices else kinds.CPU


def _version(model: Model) -> dict[str, object]:
    return {"version": model.spec.version} if model.spec.version else {}


def _summary(model: Model) -> dict[str, object]:
    health = model.pool.health
    reason = {"reason": health.reason} if health.reason else {}
    return {"modelName": model.spec.name, "modelUrl": model.location, "status": _STATUSES[health.status], **reason}


def _details(model: Model) -> dict[str, object]:
    settings = model.pool.model.settings
    return _summary(model) | {
        "batchSize": settings.batch_size,
        "maxBatchDelayMillis": settings.max_batch_delay_ms,
        "maxIdleSeconds": settings.max_idle_s,
        "queueSize": settings.job_queue_size,
        "requestInQueue": model.pool.num_waiting,
        "loadedAtStartup": model.is_from_startup,
        "workerGroups": list(map(_group_details, model.pool.groups)),
    }


def _group_details(group: Group) -> dict[str, object]:
    workers = [
        {
            "id": supervisor.worker.name,
            "startTime": datetime.fromtimestamp(supervisor.worker.started_at, UTC),
            "status": supervisor.state,
        }
        for supervisor in group.supervisors
    ]
    device = {"deviceType": "gpu" if group.devices else "cpu", "deviceId": _device_name(group)}
    return {"device": device, "minWorkers": group.min_workers, "maxWorkers": group.max_workers, "workers": workers}
