"""The grammar of load_models: `[name[:version[:engine[:devices]]]=]location`, separated by commas or blanks."""

import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlsplit

from rollserve.config.entries import Entry, hide_url_secrets
from rollserve.config.schema import refusal

_GRAMMAR = "[name[:version[:engine[:devices]]]=]location"
_NAME = re.compile(r"\w[\w.-]*", re.ASCII)
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_ARCHIVE = re.compile(r"\.(zip|tar|tar\.gz|tgz)$")
_DJL_HUB = "djl://ai.djl.huggingface.pytorch/"


@dataclass(frozen=True)
class ModelSpec:
    """A model to load: a folder, a Hub id, or settings from the one and weights from the other."""

    name: str
    version: str | None = None
    folder: Path | None = None
    overrides: tuple[Entry, ...] = ()  # stronger than everything else
    fallbacks: tuple[Entry, ...] = ()  # weaker than serving.properties and OPTION_*


def parse_specs(entry: Entry) -> list[ModelSpec]:
    return [_parse_spec(text, entry) for text in re.split(r"[,\s]+", entry.value) if text]


def locate(location: str, entry: Entry) -> ModelSpec:
    """The model at a folder, a file: or djl:// URL, or a Hub id; `entry` is where that was written."""
    shown = hide_url_secrets(location)
    if location.startswith("file:"):
        path, hub_id = Path(unquote(urlsplit(location).path)), ""
    else:
        path, hub_id = Path(location).expanduser(), location.removeprefix(_DJL_HUB)
    if path.is_dir():
        return ModelSpec(name_for(path.resolve().name), folder=path.resolve())
    if _ARCHIVE.search(location) or "://" in hub_id:
        raise refusal(entry, f"archives and URLs are not supported. Unpack {shown} into a folder, and name that.")
    if path.exists():
        raise refusal(entry, f"{shown} is a file. Name the folder that holds the model.")
    if not is_hub_id(hub_id):
        raise refusal(entry, f"there is no folder {shown}, and it is not a Hub id such as org/name. Check the path.")
    return ModelSpec(name_for(hub_id), overrides=(Entry("option.model_id", hub_id, entry.source),))


def is_hub_id(text: str) -> bool:
    return bool(_HUB_ID.fullmatch(text))


def is_archive(path: Path) -> bool:
    return bool(_ARCHIVE.search(path.name))


def name_for(text: str) -> str:
    return re.sub(r"\W", "_", text, flags=re.ASCII) or "model"


def _parse_spec(text: str, entry: Entry) -> ModelSpec:
    head, equals, location = text.partition("=")
    if not equals or "/" in head:  # any "=" belongs to the location
        return locate(text, entry)
    fields = head.removeprefix("[").removesuffix("]").split(":")
    if len(fields) > 4 or not location or not all(_NAME.fullmatch(field) for field in fields[:2] if field):
        raise refusal(entry, f"expected {_GRAMMAR}, with letters, digits, '_', '.' and '-' in a name or version.")
    name, version, engine, devices = fields + [""] * (4 - len(fields))
    found = locate(location, entry)
    overrides = Entry("engine", engine, entry.source), Entry("load_on_devices", devices, entry.source)
    return ModelSpec(name or found.name, version or None, found.folder, (*overrides, *found.overrides))
