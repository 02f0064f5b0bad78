"""Imports an adapter's own model.py, for its formatters."""

import importlib.util
import logging
import sys
from pathlib import Path
from types import ModuleType

from rollserve.config.adapters import CODE_FILE, Adapter
from rollserve.config.model import ModelSettings
from rollserve.errors import AdapterError, StartupError
from rollserve.handlers.user_code.importing import is_own_file
from rollserve.handlers.user_code.remedies import described
from rollserve.worker.djl.formatters import Formatters, InputFormatter, OutputFormatter

logger = logging.getLogger("rollserve.djl")


def formatters_of(adapter: Adapter, settings: ModelSettings) -> Formatters:
    folder = Path(adapter.source_folder)
    try:
        module = _import(f"adapter_{adapter.id}", folder)
        if formatters := Formatters.of(module, settings):
            return formatters
        reader, writer = getattr(module, "input_fn", None), getattr(module, "output_fn", None)
        return Formatters(reader and InputFormatter.of(reader, settings), writer and OutputFormatter.of(writer))
    except StartupError as error:
        raise AdapterError(str(error)) from error
    except (Exception, SystemExit) as error:
        logger.error("the code of the adapter %s failed", adapter.name, exc_info=error)
        raise AdapterError(f"Its {CODE_FILE} cannot be imported: {described(error, str(folder))}") from error


def _import(name: str, folder: Path) -> ModuleType:
    """Nothing of the folder stays in sys.modules or on sys.path, so two adapters may have siblings of the same name."""
    spec = importlib.util.spec_from_file_location(name, folder / CODE_FILE)
    assert spec
    assert spec.loader
    known = set(sys.modules)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(folder))
    importlib.invalidate_caches()
    try:
        spec.loader.exec_module(module)
    finally:
        sys.path.remove(str(folder))
        for added in sys.modules.keys() - known:
            if is_own_file(Path(str(getattr(sys.modules[added], "__dict__", {}).get("__file__"))), folder):
                del sys.modules[added]
    return module
