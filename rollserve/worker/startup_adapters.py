"""Finds the adapters that a model has from the start, and checks them against its plan."""

import logging
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from rollserve.config.adapters import (
    CONFIG_FILE,
    FOLDER,
    NAME_RULE,
    Adapter,
    files_of,
    is_adapter_name,
    subfolders,
)
from rollserve.config.secrets import shown_location
from rollserve.config.specs import is_hub_id
from rollserve.errors import AdapterError, StartupError
from rollserve.handlers.backend import BackendPlan, LoadContext
from rollserve.sources.hub_adapter import fetch_adapter
from rollserve.sources.outline import is_outline

logger = logging.getLogger(__name__)


def plan_adapters(context: LoadContext, backend: BackendPlan | None) -> list[Adapter]:
    """Without a back-end, the model's own code loads the adapters, and they may be in any format."""
    settings = context.model.settings
    context.notes.begin("adapters")
    if not settings.has_adapters:
        _warn_of_unused(context)
        return []
    if backend and not backend.open_adapter:
        raise settings.refusal(
            settings.adapters_field,
            "adapters need text generation in a rolling batch, on the huggingface, vllm or trtllm entrypoint. Change "
            "the settings that prevent that, or serve each adapter as a model of its own.",
        )
    found: dict[str, Adapter] = {}
    for adapter in (*_in_folders(context), *_listed(context)) if context.finds_adapters else ():
        if (other := found.setdefault(adapter.name, adapter)) is not adapter:
            raise StartupError(f"Two adapters are named {adapter.name}: {other.src} and {adapter.src}. Rename one.")
        if backend and backend.open_adapter:
            context.report(f"checking the adapter {adapter.name}")
            _check(adapter, backend.open_adapter)
    return list(found.values())


def _check(adapter: Adapter, open_adapter: Callable[[Path], object]) -> None:
    folder = Path(adapter.folder)
    if any(is_outline(file) and file.suffix != ".safetensors" for file in files_of(folder)):  # It has no header.
        return
    try:
        open_adapter(folder)
    except AdapterError as error:
        raise StartupError(adapter.refusal(error)) from error


def _model_folders(context: LoadContext) -> list[Path]:
    places = (context.model.folder, context.model.settings.model_id)
    return list(dict.fromkeys(Path(place).resolve() for place in places if place and os.path.isdir(place)))  # noqa: PTH112


def _in_folders(context: LoadContext) -> Iterator[Adapter]:
    for folder in (child for parent in _model_folders(context) for child in subfolders(parent)):
        if not is_adapter_name(folder.name):
            raise StartupError(f"{folder} cannot be an adapter's name, which may have {NAME_RULE}. Rename it.")
        yield Adapter.at(folder.name, str(folder), folder)


def _listed(context: LoadContext) -> Iterator[Adapter]:
    settings = context.model.settings
    for name, location, revision in settings.lora_adapters or ():
        if os.path.isdir(place := context.locate(location)):  # noqa: PTH112
            yield Adapter.at(name, shown_location(location), Path(place))
        elif is_hub_id(location):
            context.report(f"fetching {location} from the Hub")
            yield Adapter.at(name, location, fetch_adapter(location, revision), may_have_code=False)
        else:
            raise settings.refusal("lora_adapters", f"there is no folder {shown_location(location)}. Check the path.")


def _warn_of_unused(context: LoadContext) -> None:
    for folder in _model_folders(context):
        if any((child / CONFIG_FILE).is_file() for child in subfolders(folder)):
            logger.warning("%s holds LoRA adapters, which are not served. Set option.enable_lora=true", folder / FOLDER)
