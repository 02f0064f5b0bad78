"""The server's state in one document, for the console and for people."""

import time

from rollserve import __version__
from rollserve.config.effective import Setting, effective_settings
from rollserve.config.schema import Settings
from rollserve.frontend.fleet.pool import Pool
from rollserve.frontend.fleet.registry import Registry
from rollserve.frontend.fleet.supervisor import Supervisor
from rollserve.frontend.http.metrics import COUNTERS, GAUGES


def describe_status(registry: Registry, settings: Settings) -> dict[str, object]:
    return {
        "version": __version__,
        "time": time.time(),
        "settings": _settings(settings),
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
        "workers": list(map(_worker, pool.supervisors)),
        "settings": _settings(pool.model.settings),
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


def _settings(settings: Settings) -> list[Setting]:
    return [setting for setting in effective_settings(settings) if setting.value is not None]
