"""Passes LMCache its settings. It runs in vLLM's processes, and reads their environment."""

import importlib.util
import os
import shutil
import tempfile
from pathlib import Path

from rollserve import host
from rollserve.config import lmcache
from rollserve.errors import StartupError
from rollserve.handlers.backend import LoadContext

_RESERVED_FRACTION = 0.2


def lmcache_variables(context: LoadContext, model_bytes: int) -> dict[str, str]:
    settings, file = context.model.settings, lmcache.config_file(context.model)
    variables = {lmcache.FILE_VARIABLE: str(file)} if file else {}
    if not lmcache.is_on(settings):
        return variables
    if not importlib.util.find_spec("lmcache"):
        raise StartupError(
            "The settings turn on LMCache, which is not installed. Run `pip install lmcache` beside vLLM."
        )
    variables["LMCACHE_TRACK_USAGE"] = os.environ.get("LMCACHE_TRACK_USAGE", "false")
    # LMCache names a prefix by Python's hash, which must be the same in every process.
    variables["PYTHONHASHSEED"] = os.environ.get("PYTHONHASHSEED", "0")
    if not settings.lmcache_auto_config:
        return variables

    def gigabytes_for_each_gpu(free: int) -> str:
        spare = max(0.0, free - max(_RESERVED_FRACTION * free, 2 * model_bytes))
        return f"{spare * context.placement.memory_share / (len(context.placement.gpus) or 1) / 2**30:.1f}"

    scratch = Path(tempfile.gettempdir())
    return variables | {
        "LMCACHE_MAX_LOCAL_CPU_SIZE": gigabytes_for_each_gpu(host.available_memory()),
        "LMCACHE_ENABLE_LAZY_MEMORY_ALLOCATOR": "true",
        "LMCACHE_LOCAL_DISK": f"{(scratch / 'lmcache').as_uri()}/",
        "LMCACHE_MAX_LOCAL_DISK_SIZE": gigabytes_for_each_gpu(shutil.disk_usage(scratch).free),
    }
