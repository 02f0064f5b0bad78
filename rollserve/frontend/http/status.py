"""The server's state in one document, for the console and for people."""

import time

from rollserve import __version__
from rollserve.config.effective import Setting, effective_settings
from rollserve.config.entries import fold, printable
from rollserve.config.schema import Settings
from rollserve.frontend.fleet.pool import Pool
from rollserve.frontend.fleet.registry import Registry
from rollserve.frontend.fleet.supervisor import Supervisor
from rollserve.frontend.http.admission import AdmissionControl
from rollserve.frontend.http.metrics import COUNTERS, GAUGES


def describe_status(registry: Registry, settings: Settings, admission: AdmissionControl) -> dict[str, object]:
    return {
        "version": __version__,
        "time": time.time(),
        "draining": admission.is_closed,
        "in_flight": admission.num_in_flight,
        "settings": _settings(settings),
        "warnings": _warnings(settings, with_unused=True),
        "failed_loads": [{"label": label, "reason": reason} for label, reason in registry.failures.items()],
        "models": [_model(model.pool) for model in registry.models],
    }


def _model(pool: Pool) -> dict[str, object]:
    abilities = pool.known_abilities
    return {
        "name": pool.model.name,
        "version": pool.model.version,
        "label": pool.model.label,
        "status": pool.health.status,
        "reason": pool.health.reason,
        "task": abilities.task,
        "generates": abilities.generates,
        **{name: read(pool) for name, (_, read) in GAUGES.items()},
        **{name: getattr(pool.stats, name) for name in COUNTERS},
        "requests": pool.stats.requests,
        "errors": pool.stats.errors,
        "request_seconds": pool.stats.request_s,
        "recent_errors": list(pool.stats.recent_errors),
        "adapters": list(pool.adapters.table.adapters),
        "workers": list(map(_worker, pool.supervisors)),
        "settings": _in_force(pool),
        "warnings": _warnings(pool.model.settings, with_unused=not pool.model.has_user_code),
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
    }


def _warnings(settings: Settings, *, with_unused: bool) -> list[str]:
    return list(map(printable, (*settings.notes, *(settings.unused_notes if with_unused else ()))))


def _in_force(pool: Pool) -> list[Setting]:
    """The warnings name the keys that have no effect, so those are left out."""
    settings = pool.model.settings
    unused = {key for key, note in settings.unused.items() if note in settings.unused_notes}
    listed = [each for each in _settings(settings) if pool.model.has_user_code or fold(each.key) not in unused]
    if not any(group.was_scaled for group in pool.groups):
        return listed
    bounds = {"minWorkers": "min_workers", "maxWorkers": "max_workers"}
    scaled = [
        Setting(key, ", ".join(str(getattr(group, field)) for group in pool.groups), "PUT /models")
        for key, field in bounds.items()
    ]
    replaced = {*bounds, *(settings.given[field].key for field in bounds.values() if field in settings.given)}
    return scaled + [each for each in listed if each.key not in replaced]


def _settings(settings: Settings) -> list[Setting]:
    return [setting for setting in effective_settings(settings) if setting.value is not None]
