"""LMCache's settings, with which DJL keeps prefixes outside the GPU. On our engine they size the prefix cache."""

import logging
import math
import os
from pathlib import Path
from typing import Annotated

import msgspec

from rollserve.config.model import ModelConfig, ModelSettings
from rollserve.errors import StartupError

logger = logging.getLogger(__name__)

FILE_VARIABLE = "LMCACHE_CONFIG_FILE"


class _Config(msgspec.Struct):
    """The keys that say where prefixes are kept, with LMCache's defaults."""

    local_cpu: bool = True
    max_local_cpu_size: Annotated[float, msgspec.Meta(ge=0)] = 5.0  # GiB
    local_disk: str | None = None
    remote_url: str | None = None


def is_on(settings: ModelSettings) -> bool:
    return settings.lmcache_auto_config or _connector(settings).startswith("LMCache")


def config_file(model: ModelConfig) -> Path | None:
    settings = model.settings
    if not (name := settings.lmcache_config_file or os.environ.get(FILE_VARIABLE)):
        return None
    if settings.lmcache_auto_config:
        raise settings.refusal("lmcache_auto_config", f"this conflicts with LMCache's file {name}. Remove one of them.")
    path = Path(model.folder or ".", name).absolute()
    if not path.is_file():
        raise settings.refusal("lmcache_config_file", f"LMCache's file {path} does not exist. Correct its name.")
    return path


def prefix_cache_mb(model: ModelConfig, *, on_gpu: bool) -> float:
    """Returns the memory that the settings give to finished requests' prefixes, and warns once of what they lose."""
    settings, file = model.settings, config_file(model)
    gigabytes, lost = settings.kv_offloading_size or 0.0, []
    if settings.lmcache_auto_config:
        gigabytes, lost = math.inf, ["on disk (option.lmcache_auto_config)"]
    elif is_on(settings):
        config = _read(file)
        gigabytes = gigabytes or (config.max_local_cpu_size if config.local_cpu else 0)
        lost += ["on disk (local_disk)"] if config.local_disk else []
        lost += ["in a remote store (remote_url)"] if config.remote_url else []
    elif connector := _connector(settings):
        lost.append(f"through {connector} (option.kv_transfer_config)")
    elif file:
        lost.append(f"as {file.name} says, since option.kv_transfer_config does not turn LMCache on")
    if on_gpu and gigabytes:
        lost.insert(0, "in the host's memory")
    if lost:
        place = "the GPU's memory" if on_gpu else "memory"
        logger.warning("rollserve's engine keeps prefixes only in %s, and not %s", place, " or ".join(lost))
    return gigabytes * 1024


def _connector(settings: ModelSettings) -> str:
    return str((settings.kv_transfer_config or {}).get("kv_connector") or "")


def _read(file: Path | None) -> _Config:
    """As in LMCache, a variable overrides the file."""
    variables = {name: os.environ.get(f"LMCACHE_{name.upper()}") for name in _Config.__struct_fields__}
    try:
        written = msgspec.yaml.decode(file.read_bytes(), type=dict | None) if file else None
        given = (written or {}) | {name: value for name, value in variables.items() if value}
        return msgspec.convert(given, _Config, strict=False)
    except (OSError, msgspec.MsgspecError) as error:
        where = f"{file} and the LMCACHE_* variables" if file else "the LMCACHE_* variables"
        raise StartupError(f"Cannot read LMCache's settings from {where}: {error}. Correct that.") from error
