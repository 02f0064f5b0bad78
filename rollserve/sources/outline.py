"""A model's folder as it would be once fetched, except that weight files have their size but no data."""

import os
import struct
from pathlib import Path

from rollserve import limits
from rollserve.config.discovery import model_root
from rollserve.config.gguf import is_gguf
from rollserve.config.secrets import shown_location
from rollserve.config.specs import is_archive
from rollserve.sources import s3, web
from rollserve.sources.cache import Report
from rollserve.sources.fetch import fetch_folder, file_name

SMALL_BYTES = 64 << 20

_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".onnx", ".engine", ".neff", ".h5", ".msgpack")
_HEADER_LENGTH = struct.Struct("<Q")  # what a safetensors file begins with


def outline_folder(location: str, scratch: Path, report: Report) -> Path | None:
    """Like fetch_folder, but returns None for an archive that is large or of unknown size.

    Such an archive cannot be read in part, so only access to it is checked.
    """
    if location.startswith("s3://") and not is_archive(location):
        place = s3.Location(location)
        objects = [place.as_object()] if is_gguf(location) else place.as_prefix()
        return model_root(_outline_objects(place, objects, scratch, report))
    if is_gguf(file_name(location)):
        with web.opened(location, None) as response:
            if (length := response.length) is None:
                return None
            write_outline(scratch / file_name(location), response.read(limits.MAX_GGUF_HEADER_BYTES), length)
        return scratch
    size = _archive_size(location)
    return fetch_folder(location, report) if size is not None and size <= SMALL_BYTES else None


def write_outline(path: Path, start: bytes, size: int) -> None:
    with path.open("wb") as file:
        file.write(start)
        file.truncate(size)
    if len(start) < size:
        _mark_of(path).touch()


def is_outline(path: Path) -> bool:
    return _mark_of(path).exists()


def _mark_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.outline")


def too_large(location: str) -> str:
    return (
        f"{shown_location(location)} can be read, but only an archive that is known to be under "
        f"{SMALL_BYTES >> 20} MB is opened. Unpack it, and check the folder."
    )


def _archive_size(location: str) -> int | None:
    if location.startswith("s3://"):
        return s3.Location(location).as_object().size
    if location.startswith(("http://", "https://")):
        with web.opened(location, None) as response:
            return response.length
    return Path(location).stat().st_size if os.path.isfile(location) else 0  # noqa: PTH113 (fetching explains that)


def _outline_objects(location: s3.Location, objects: list[s3.Object], folder: Path, report: Report) -> Path:
    for item in objects:
        if item.size <= SMALL_BYTES and not item.name.endswith(_WEIGHTS):
            location.download([item], folder, report)
            continue
        head = location.read_start(item, limits.MAX_GGUF_HEADER_BYTES if is_gguf(item.name) else _HEADER_LENGTH.size)
        if item.name.endswith(".safetensors") and len(head) == _HEADER_LENGTH.size:
            head = location.read_start(item, len(head) + min(_HEADER_LENGTH.unpack(head)[0], SMALL_BYTES))
        write_outline(location.place_for(item, folder), head, item.size)
    return folder
