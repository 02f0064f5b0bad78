"""The server's state in one document, for the console and for people."""

import time

from msgspec.structs import asdict

from rollserve import __version__
from rollserve.config.effective import Setting, effective_settings
from rollserve.config.entries import printable
from rollserve.config.schema import Settings
from rollserve.frontend.fleet.pool import Pool
from rollserve.frontend.fleet.registry import Registry
from rollserve.frontend.fleet.supervisor import Supervisor
from rollserve.frontend.http.admission import AdmissionControl
from rollserve.frontend.http.metrics import COUNTERS, GAUGES
from rollserve.frontend.http.tracing import Tracer


def describe_status(
    registry: Registry, settings: Settings, admission: AdmissionControl, tracer: Tracer | None
) -> dict[str, object]:
    warnings = _warnings(*settings.warnings, *(tracer.warnings if tracer else ()))
    return {
        "version": __version__,
        "time": time.time(),
        "draining": admission.is_closed,
        "in_flight": admission.num_in_flight,
        "settings": _marked(effective_settings(settings), warnings),
        "warnings": warnings,
        "failed_loads": list(registry.failures.values()),
        "models": [_model(model.pool) for model in registry.models],
    }


def _model(pool: Pool) -> dict[str, object]:
    abilities = pool.known_abilities
    of_workers = (warning for each in pool.supervisors for warning in each.worker.abilities.warnings)
    warnings = _warnings(*pool.model.warnings, *pool.placement_warnings, *of_workers)
    return {
        "name": pool.model.name,
        "version": pool.model.version,
        "label": pool.model.label,
        "status": pool.health.status,
        "reason": pool.health.reason,
        "task": abilities.task,
        "generates": abilities.generates,
        "example": abilities.example,
        **{name: read(pool) for name, (_, read) in GAUGES.items()},
        **{name: getattr(pool.stats, name) for name in COUNTERS},
        "requests": pool.stats.requests,
        "errors": pool.stats.errors,
        "request_seconds": pool.stats.request_s,
        "recent_errors": list(pool.stats.recent_errors),
        "adapters": list(pool.adapters.table.adapters),
        "workers": list(map(_worker, pool.supervisors)),
        "settings": _marked(_in_force(pool), warnings),
        "warnings": warnings,
    }


def _worker(supervisor: Supervisor) -> dict[str, object]:
    worker = supervisor.worker
    return {
        "name": worker.name,
        "state": supervisor.state,
        "progress": worker.progress.text if supervisor.state == "LOADING" else None,
        "pid": worker.pid,
        "requests": len(worker.jobs),
        "last_error": supervisor.last_crash or None,
        "failed_at": supervisor.crashed_at,
    }


def _warnings(*texts: str) -> list[str]:
    return list(dict.fromkeys(map(printable, texts)))


def _marked(settings: list[Setting], warnings: list[str]) -> list[dict[str, str | None]]:
    """A warning about a setting begins with its source and its key."""

    def warning_of(setting: Setting) -> str | None:
        starts = tuple(f"{setting.source}: {setting.key}{mark}" for mark in "=:")
        return next((text.removeprefix(f"{setting.source}: ") for text in warnings if text.startswith(starts)), None)

    return [asdict(each) | {"warning": warning_of(each)} for each in settings if each.value is not None]


def _in_force(pool: Pool) -> list[Setting]:
    settings = pool.model.settings
    listed = effective_settings(settings)
    if not any(group.was_scaled for group in pool.groups):
        return listed
    bounds = {"minWorkers": "min_workers", "maxWorkers": "max_workers"}
    scaled = [
        Setting(key, ", ".join(str(getattr(group, field)) for group in pool.groups), "PUT /models")
        for key, field in bounds.items()
    ]
    replaced = {*bounds, *(settings.given[field].key for field in bounds.values() if field in settings.given)}
    return scaled + [each for each in listed if each.key not in replaced]
