"""Folders that are filled once, by whichever process gets there first, and are never seen half full."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from rollserve import __version__
from rollserve.errors import StartupError

Report = Callable[[str], None]


def cached(kind: str, key: str, fill: Callable[[Path], object]) -> Path:
    """The folder for `key`. It counts as filled only once `fill` has returned, so an interrupted one starts again."""
    folder = _folder(kind, key)
    content, complete = folder / "content", folder / "complete"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / "lock"):
            if not (complete.exists() and content.is_dir()):
                complete.unlink(missing_ok=True)
                shutil.rmtree(content, ignore_errors=True)
                content.mkdir()
                try:
                    fill(content)
                except BaseException:
                    shutil.rmtree(content, ignore_errors=True)
                    raise
                complete.touch()
    except OSError as error:
        raise StartupError(
            f"Cannot fill the cache in {folder}: {error}. Set SERVING_DOWNLOAD_DIR to a writable folder with room."
        ) from error
    return content


def is_cached(kind: str, key: str) -> bool:
    return (_folder(kind, key) / "complete").exists()


def megabytes(done: int, total: int | None) -> str:
    return f"{done / 1e6:.0f} of {max(done, total) / 1e6:.0f} MB" if total else f"{done / 1e6:.0f} MB"


def _folder(kind: str, key: str) -> Path:
    return _root() / f"rollserve-{__version__}" / kind / hashlib.sha256(key.encode()).hexdigest()[:32]


def _root() -> Path:
    if chosen := os.environ.get("SERVING_DOWNLOAD_DIR") or os.environ.get("DJL_CACHE_DIR"):
        return Path(chosen).absolute()
    usual = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))  # noqa: PTH111
    if os.access(usual if usual.exists() else usual.parent, os.W_OK):
        return usual.absolute()
    # Code is run from the cache, so in the shared temporary folder no other user may own it.
    private = Path(tempfile.gettempdir(), f"rollserve-cache-{os.getuid()}")
    private.mkdir(mode=0o700, exist_ok=True)
    if private.lstat().st_uid != os.getuid():
        raise StartupError(f"{private} belongs to another user. Set SERVING_DOWNLOAD_DIR to a folder of your own.")
    return private
