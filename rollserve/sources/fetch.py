"""Fetches a model from any location into a folder."""

import tempfile
import uuid
from collections.abc import Callable
from pathlib import Path
from urllib.parse import urlsplit

from rollserve import limits
from rollserve.config.discovery import model_root
from rollserve.config.gguf import is_gguf
from rollserve.config.secrets import shown_location
from rollserve.config.specs import is_archive
from rollserve.errors import StartupError
from rollserve.sources import s3, web
from rollserve.sources.archives import unpack
from rollserve.sources.cache import Report, cached


def fetch_folder(location: str, report: Report, *, allowed: str | None = None) -> Path:
    """`location` is an S3 prefix, an archive anywhere, or a GGUF file at a URL. It is fetched again when it changes."""
    if location.startswith("s3://"):
        folder = _from_s3(location, report)
    elif location.startswith(("http://", "https://")):
        with web.opened(location, allowed) as response:
            version = response.headers["ETag"] or response.headers["Last-Modified"] or uuid.uuid4()
            key = f"{location.partition('?')[0]} {version} {response.length}"  # a signed query is new every time
            folder = _unpacked(key, location, lambda archive: web.save(response, archive, report), report)
    else:
        folder = _from_disk(Path(location), report)
    return model_root(folder)


def fetch_file(url: str) -> Path:
    """Downloads a small file into the cache."""
    with web.opened(url, None) as response:
        content = response.read(limits.MAX_SCRIPT_BYTES + 1)
        if len(content) > limits.MAX_SCRIPT_BYTES:
            raise StartupError(
                f"{shown_location(url)} is larger than the limit for a script, {limits.MAX_SCRIPT_BYTES} bytes. "
                "Check the URL."
            )
        response.read()  # raises if the reply was cut short
    name = file_name(url)
    return cached("files", f"{name} {content.hex()}", lambda folder: (folder / name).write_bytes(content)) / name


def _from_s3(url: str, report: Report) -> Path:
    location = s3.Location(url)
    if is_archive(url) or is_gguf(url):
        item = location.as_object()
        return _unpacked(f"{url} {item}", url, lambda path: location.download([item], path.parent, report), report)
    objects = location.as_prefix()
    return cached("models", f"{url} {objects}", lambda folder: location.download(objects, folder, report))


def _from_disk(archive: Path, report: Report) -> Path:
    if not archive.is_file():
        raise StartupError(f"There is no archive {archive}. Check the path.")
    key = f"{archive.resolve()} {archive.stat().st_size} {archive.stat().st_mtime_ns}"
    return cached("models", key, lambda folder: unpack(archive, folder, str(archive), report))


def _unpacked(key: str, url: str, download: Callable[[Path], None], report: Report) -> Path:
    def fill(folder: Path) -> None:
        if is_gguf(name := file_name(url)):
            download(folder / name)
            return
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            archive = Path(scratch, name)
            download(archive)
            unpack(archive, folder, shown_location(url), report)

    return cached("models", key, fill)


def file_name(url: str) -> str:
    return Path(url if url.startswith("s3://") else urlsplit(url).path).name or "model"
