"""Imports a user's module as Python itself would if it were run from its own folder."""

import importlib.abc
import importlib.machinery
import importlib.util
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

_PIPELINES = "transformers.pipelines"


def import_file(path: Path, *folders: Path) -> ModuleType:
    """The file's folder and then `folders` go first on sys.path. The module's exceptions propagate."""
    add_to_path(path.parent, *folders)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    if spec is None or spec.loader is None:
        raise ImportError(f"{path} is not a Python file")
    module = importlib.util.module_from_spec(spec)
    # The module is registered by name for its siblings and pickles, but never replaces a library.
    is_taken = path.stem in sys.modules and getattr(sys.modules[path.stem], "__file__", None) != str(path)
    if not is_taken:
        sys.modules[path.stem] = module
    spec.loader.exec_module(module)
    return module


def add_to_path(*folders: Path) -> None:
    sys.path[:0] = dict.fromkeys(map(str, folders))
    if _PIPELINES in sys.modules:
        _restore_pipelines()
    elif not any(isinstance(finder, _PipelinesWatcher) for finder in sys.meta_path):
        sys.meta_path.insert(0, _PipelinesWatcher())


def _restore_pipelines() -> None:
    from rollserve.handlers.huggingface import restored

    restored.register()


class _PipelinesWatcher(importlib.abc.MetaPathFinder):
    """Scripts written for transformers 4 ask for pipelines that 5 dropped. Importing transformers takes seconds, so
    the pipelines are restored only when the user's code imports it."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name == _PIPELINES else None
        if spec and spec.origin:
            spec.loader = _RestoringLoader(name, spec.origin)
        return spec


class _RestoringLoader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _restore_pipelines()
