"""Which models a deployment has."""

import dataclasses
from pathlib import Path

from rollserve.config import adapters
from rollserve.config.entries import Entry
from rollserve.config.environment import Environment
from rollserve.config.server import ServerSettings
from rollserve.config.specs import ModelSpec, is_archive, locate, name_for, parse_specs
from rollserve.errors import StartupError

_MODEL_FILES = (
    *("serving.properties", "config.json", "modules.json", "model.py", "code/inference.py", "*.onnx"),
    *("model.skops", "model.joblib", "model.pkl", "model.pickle", "model.cloudpkl"),
)
_LESSER_FILES = (adapters.CONFIG_FILE, "*.gguf")  # In a store with other models, a folder of these is skipped.


def find_models(server: ServerSettings, environment: Environment, argument: str | None) -> list[ModelSpec]:
    """`argument` is the command line's MODEL, which overrides every other source."""
    if argument:
        return [locate(argument, Entry("MODEL", argument, "the command line"))]
    if server.load_models.upper() == "NONE" or server.multi_model:
        return []
    from_store = server.load_models.upper() == "ALL"
    specs = _scan_store(server) if from_store else parse_specs(server.given["load_models"])

    if hub_model := environment.entry("HF_MODEL_ID", "option.model_id"):
        specs = _with_hub_model(specs, hub_model, environment, from_store=from_store)
    elif not specs and (model_id := environment.entry("OPTION_MODEL_ID", "option.model_id")):
        found = locate(model_id.value, model_id)
        specs = [ModelSpec(found.name, folder=found.folder)]
    elif not specs and (model_id := environment.entry("MODEL_ID", "option.model_id")):  # TGI's and TEI's name
        specs = [locate(model_id.value, model_id)]
    if not specs:
        where = f" The model store {server.model_store} is empty or missing." if server.model_store else ""
        raise StartupError(
            f"There is no model to serve.{where} Name one with `rollserve serve MODEL`, HF_MODEL_ID, "
            "SERVING_LOAD_MODELS or a model store (-s FOLDER)."
        )
    _check_unique(specs)
    return specs


def _with_hub_model(
    specs: list[ModelSpec], model_id: Entry, environment: Environment, *, from_store: bool
) -> list[ModelSpec]:
    """HF_MODEL_ID supplies the weights of a store's only model, or of a single listed model that has none.

    In any other case it is added as a model of its own.
    """
    options = tuple(environment.hub_model_options())
    lone = specs[0].folder if len(specs) == 1 else None
    is_inside = lone and (lone / model_id.value).exists() and not is_archive(model_id.value)
    found = ModelSpec("") if is_inside else locate(model_id.value, model_id)
    if lone and (from_store or not found.name or not (lone / "config.json").exists()):
        return [dataclasses.replace(specs[0], fallbacks=(model_id, *options))]
    if found.folder and any(spec.folder == found.folder for spec in specs):
        return specs
    return [*specs, dataclasses.replace(found, fallbacks=(*found.fallbacks, *options))]


def _scan_store(server: ServerSettings) -> list[ModelSpec]:
    if server.model_store is None or not (store := Path(server.model_store).expanduser().resolve()).is_dir():
        return []
    children = _children(store)
    entry = server.given["model_store"]
    models = [locate(str(child), entry) for child in children if is_archive(child.name) or _is_model(model_root(child))]
    if not (models or _has(store, "*.gguf")) and all(_has(child, "*.gguf") for child in children):
        models = [locate(str(child), entry) for child in children] if len(children) > 1 else []
    # A SageMaker model folder may hold only code/ and weights/; that is one model, not a store of two.
    if _is_model(store) or (children and not models):
        return [ModelSpec(name_for(store.name), folder=store)]
    return models


def model_root(folder: Path) -> Path:
    """An unpacked archive often wraps the model in one more folder."""
    children = _children(folder) if folder.is_dir() and not _is_model(folder) else []
    return children[0] if len(children) == 1 and _has(children[0], *_MODEL_FILES, *_LESSER_FILES) else folder


def _children(folder: Path) -> list[Path]:
    try:
        return sorted(child for child in folder.iterdir() if not child.name.startswith((".", "lost+found", "__")))
    except OSError as error:
        raise StartupError(f"Cannot read the folder {folder}: {error.strerror}. Check its permissions.") from error


def _is_model(folder: Path) -> bool:
    return _has(folder, *_MODEL_FILES)


def _has(folder: Path, *patterns: str) -> bool:
    return any(path.is_file() for pattern in patterns for path in folder.glob(pattern))


def _check_unique(specs: list[ModelSpec]) -> None:
    seen = set()
    for spec in specs:
        if (spec.name, spec.version) in seen:
            raise StartupError(
                f"Two models are both named {spec.name}. Give each a name or version of its own: "
                "-m first=FOLDER second=FOLDER."
            )
        seen.add((spec.name, spec.version))
