"""Finds and copies the files of an adapter that is registered over HTTP."""

import os
import re
import shutil
import tempfile
import weakref
from pathlib import Path
from urllib.parse import unquote

import msgspec

from rollserve.config.adapters import Adapter, files_of, stamp_of
from rollserve.config.secrets import shown_location
from rollserve.config.specs import is_hub_id, needs_fetching
from rollserve.errors import AdapterError, ForbiddenError, InsufficientMemoryError, StartupError
from rollserve.sources.fetch import fetch_folder
from rollserve.sources.hub_adapter import fetch_adapter


class MissingSourceError(AdapterError):
    pass


class Copy:
    """An adapter's weights in a temporary folder, which goes when the last reference to this object does.

    Workers read an adapter again after an eviction or a restart. By then its owner may have overwritten the original.
    """

    def __init__(self, adapter: Adapter) -> None:
        try:
            folder = Path(tempfile.mkdtemp(prefix="rollserve-adapter-"))
            self.remove = weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
            for file in files_of(Path(adapter.folder)):
                shutil.copyfile(file, folder / file.name)
        except PermissionError as error:
            raise AdapterError(f"Cannot copy {error.filename}: {error.strerror}. Check the permissions.") from error
        except OSError as error:
            raise InsufficientMemoryError(
                f"Cannot copy the adapter: {error}. Set TMPDIR to a writable folder with room."
            ) from error
        self.adapter = msgspec.structs.replace(adapter, folder=str(folder), stamp=stamp_of(folder))


def locate(name: str, src: str, model_folder: str | None, allowed: str | None) -> Adapter:
    """`src` is a folder or an archive on the server, or a remote location that matches `allowed`. This may be slow."""
    shown, given = (
        shown_location(src),
        unquote(re.sub("^file:(//(localhost)?)?", "", src)) if src.startswith("file:") else src,
    )
    places = (Path(given).absolute(), Path(model_folder or ".", given).absolute())
    local = next((place for place in places if os.path.exists(place)), None)  # noqa: PTH110 (Path's raises for long names)
    is_url = local is None and "://" in given
    is_allowed = bool(allowed and re.fullmatch(allowed, src))
    if is_url and not is_allowed:
        raise ForbiddenError(
            "A remote adapter may be registered only if its location matches model_url_pattern "
            "(SERVING_MODEL_URL_PATTERN). Otherwise, name a folder on the server."
        )
    try:
        if local and local.is_dir():
            return Adapter.at(name, shown, local)
        if (local or is_url) and needs_fetching(location := str(local or src)):
            return Adapter.at(name, shown, fetch_folder(location, lambda _: None, allowed=allowed))
        if is_allowed and is_hub_id(src):
            return Adapter.at(name, shown, fetch_adapter(src), may_have_code=False)
    except (StartupError, OSError) as error:
        raise AdapterError(str(error)) from error
    raise MissingSourceError(f"There is no folder or archive {shown[:500]} on the server. Check the path.")
