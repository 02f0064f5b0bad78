"""The grammar of load_models: `[name[:version[:engine[:devices]]]=]location`, separated by commas or blanks."""

import dataclasses
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from rollserve.config import gguf
from rollserve.config.entries import Entry, fold
from rollserve.config.schema import refusal
from rollserve.config.secrets import shown_location

_GRAMMAR = "[name[:version[:engine[:devices]]]=]location"
_NAME = re.compile(r"\w[\w.-]*", re.ASCII)
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_ARCHIVE = re.compile(r"\.(zip|tar|tar\.gz|tgz)$")
_FILE_SUFFIX = re.compile(rf"{_ARCHIVE.pattern}|(?i:(-\d{{5}}-of-\d{{5}})?\.gguf)$")
_FETCHED_URLS = ("s3://", "http://", "https://")
_ZOO_URL = re.compile(r"djl://ai\.djl\.huggingface\.(pytorch|onnxruntime|rust)/(.*)")


@dataclass(frozen=True)
class ModelSpec:
    """A model to load: a folder, a Hub id, or a folder's settings with a Hub id's weights."""

    name: str
    version: str | None = None
    folder: Path | None = None
    remote: str | None = None  # an archive or a URL, which becomes the folder once it is fetched
    overrides: tuple[Entry, ...] = ()  # the highest precedence
    fallbacks: tuple[Entry, ...] = ()  # below serving.properties and OPTION_*

    @property
    def is_local(self) -> bool:
        """Whether it is a folder, an archive or a GGUF file on this machine."""
        files = (self.remote or "", *(entry.value for entry in self.overrides if entry.key == "option.model_id"))
        return bool(self.folder) or any(file.startswith("/") for file in files)


def parse_specs(entry: Entry) -> list[ModelSpec]:
    return [_parse_spec(text, entry) for text in re.split(r"[,\s]+", entry.value) if text]


def locate(location: str, entry: Entry) -> ModelSpec:
    """The model at a folder, an archive, a URL or a Hub id; `entry` is where that was written."""
    shown, entry = shown_location(location), dataclasses.replace(entry, is_public=True)
    if "\0" in location:
        raise refusal(entry, "a location cannot have a NUL character. Check it.")
    if location.startswith(_FETCHED_URLS):
        last_part = re.split("[?#]", shown)[0].rstrip("/").rpartition("/")[2]
        return ModelSpec(name_for(_FILE_SUFFIX.sub("", last_part)), remote=location)
    if location.startswith("djl://"):
        model_id, engine = _from_zoo(dataclasses.replace(entry, value=location))
        return ModelSpec(name_for(model_id.value), overrides=(model_id,), fallbacks=(engine,))
    if location.startswith("file:"):
        path, hub_id = Path(unquote(location.removeprefix("file:").removeprefix("//").removeprefix("localhost"))), ""
    else:
        path, hub_id = Path(os.path.expanduser(location)), location  # noqa: PTH111
    if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises for a name that is too long)
        return ModelSpec(name_for(path.resolve().name), folder=path.resolve())
    if os.path.isfile(path):  # noqa: PTH113
        name = name_for(_FILE_SUFFIX.sub("", path.name))
        if gguf.is_gguf(path.name):
            return ModelSpec(name, overrides=(Entry("option.model_id", str(located(path)), entry.source),))
        if not is_archive(path.name):
            raise refusal(entry, f"{shown} is a file. Name a GGUF file, or the folder or archive that holds the model.")
        return ModelSpec(name, remote=str(path.resolve()))
    if gguf.is_gguf(location) and not gguf.on_hub(hub_id):
        raise refusal(entry, f"there is no file {shown}. Check the path; a file on the Hub is org/name/FILE.")
    if is_archive(location) or not (is_hub_id(hub_id) or gguf.on_hub(hub_id)):
        raise refusal(
            entry, f"there is no folder or archive {shown}, and it is not a Hub id, nor an s3 or http URL. Check it."
        )
    return ModelSpec(name_for(hub_id), overrides=(Entry("option.model_id", hub_id, entry.source),))


def without_zoo_urls(entries: Iterable[Entry]) -> list[Entry]:
    """Turns a djl:// URL in option.model_id into a Hub id, and an engine that any other entry overrides."""
    kept, engines = [], []
    for entry in entries:
        if fold(entry.key) == fold("option.model_id") and entry.value.startswith("djl://"):
            entry, engine = _from_zoo(entry)
            engines.append(engine)
        kept.append(entry)
    return [*kept, *engines]


def located(path: Path) -> Path:
    """An absolute path. A link to a GGUF file keeps its name, since in the Hub's cache its target has none."""
    return path.parent.resolve() / path.name if gguf.is_gguf(path.name) else path.resolve()


def needs_fetching(location: str) -> bool:
    return location.startswith(_FETCHED_URLS) or is_archive(location)


def is_hub_id(text: str) -> bool:
    return bool(_HUB_ID.fullmatch(text))


def is_archive(name: str) -> bool:
    return bool(_ARCHIVE.search(name))


def is_name(text: str) -> bool:
    return bool(_NAME.fullmatch(text))


def name_for(text: str) -> str:
    return re.sub(r"\W", "_", text, flags=re.ASCII) or "model"


def _from_zoo(entry: Entry) -> tuple[Entry, Entry]:
    """The model id and the engine of a URL in DJL's model zoo, whose Hugging Face part mirrors the Hub."""
    url = _ZOO_URL.fullmatch(entry.value)
    if not (url and is_hub_id(url[2])):
        raise refusal(
            dataclasses.replace(entry, is_public=True),
            "of DJL's model zoo, only djl://ai.djl.huggingface.ENGINE/HUB_ID is served. Name the same model on the "
            "Hugging Face Hub, or export it to ONNX.",
        )
    return Entry("option.model_id", url[2], entry.source), Entry("engine", url[1], entry.source)


def _parse_spec(text: str, entry: Entry) -> ModelSpec:
    head, equals, location = text.partition("=")
    if not equals or "/" in head:  # any "=" belongs to the location
        return locate(text, entry)
    fields = head.removeprefix("[").removesuffix("]").split(":")
    if len(fields) > 4 or not location or not all(is_name(field) for field in fields[:2] if field):
        raise refusal(entry, f"expected {_GRAMMAR}, with letters, digits, '_', '.' and '-' in a name or version.")
    name, version, engine, devices = fields + [""] * (4 - len(fields))
    found = locate(location, entry)
    overrides = Entry("engine", engine, entry.source), Entry("load_on_devices", devices, entry.source)
    return dataclasses.replace(
        found, name=name or found.name, version=version or None, overrides=(*overrides, *found.overrides)
    )
