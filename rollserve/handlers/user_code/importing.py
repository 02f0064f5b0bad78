"""Imports a user's module as Python itself would if it were run from its own folder."""

import ast
import importlib.util
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from rollserve.handlers.user_code import transformers4

_OUR_FOLDERS = [Path(__file__).parents[2], Path(__file__).parents[3] / "djl_python"]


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
    transformers4.restore_on_import()


def is_own_file(path: Path, folder: Path) -> bool:
    """Whether it is the user's source. A model's folder may also hold an environment, or rollserve itself."""
    if path.suffix != ".py" or not path.is_relative_to(folder) or any(map(path.is_relative_to, _OUR_FOLDERS)):
        return False
    return "-packages" not in str(path.relative_to(folder)) and path.is_file()


def own_sources(module: ModuleType, folder: Path) -> Iterator[tuple[Path, ast.Module]]:
    """Parses the user's files in `folder` that have been imported so far."""
    modules = (loaded for loaded in (module, *sys.modules.values()) if isinstance(loaded, ModuleType))
    paths = dict.fromkeys(Path(str(vars(loaded).get("__file__"))) for loaded in modules)
    return ((path, ast.parse(path.read_bytes(), path)) for path in paths if is_own_file(path, folder))
