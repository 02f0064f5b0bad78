"""Reads the files in which sentence-transformers describes a model, in their old and their new formats."""

import ast
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from rollserve.config.model import ModelSettings
from rollserve.engine import vectors
from rollserve.engine.weights import safetensors
from rollserve.engine.weights.files import unreadable
from rollserve.engine.weights.tensor import to_float32
from rollserve.errors import StartupError
from rollserve.handlers.checkpoint.json_files import read_json
from rollserve.handlers.huggingface.encoders import layers
from rollserve.handlers.huggingface.encoders.layers import VECTORS, Layer, Weights

_STANDARD = re.compile(r"(?:sentence_transformers|models)\.(?:.*\.)?(\w+)")
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
# The older flag for each mode of pooling, in the order in which those modes are concatenated.
_POOLING_FLAGS = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}


class NeedsLibraryError(StartupError):
    """Names a part of the model that only sentence-transformers itself computes."""


class Description(msgspec.Struct):
    """config_sentence_transformers.json"""

    model_type: str = "SentenceTransformer"
    prompts: dict[str, str | None] | None = None
    default_prompt_name: str | None = None
    truncate_dim: int | None = None
    activation_fn: str | None = None


class Module(NamedTuple):
    kind: str
    folder: Path


@dataclass(frozen=True)
class Route:
    """The way of a text through a model."""

    first: Module  # a Transformer or a StaticEmbedding
    layers: tuple[Layer, ...] = ()


Routes = dict[str | None, Route]  # by a request's task, where None stands for a request without one


class _Listed(msgspec.Struct):
    type: str
    path: str


class _Router(msgspec.Struct):
    types: dict[str, str] = {}
    structure: dict[str, list[str]] = {}
    parameters: dict[str, Any] = {}


def read_description(folder: Path) -> Description:
    return read_json(folder / "config_sentence_transformers.json", Description)


def read_modules(folder: Path) -> list[Module]:
    return [_module(listed.type, folder, listed.path) for listed in read_json(folder / "modules.json", list[_Listed])]


def read_routes(folder: Path, modules: list[Module]) -> Routes:
    router = next((module for module in modules if module.kind in ("Router", "Asym")), None)
    if router is None:
        return {None: _route(folder, modules)}
    before, after = modules[: modules.index(router)], modules[modules.index(router) + 1 :]
    file = next(filter(Path.is_file, [router.folder / "router_config.json"]), router.folder / "config.json")
    config = read_json(file, _Router)
    if not config.structure:
        raise StartupError(f"{router.folder} lacks the router_config.json of a Router module. Copy it too.")
    routes = {}
    for name, paths in config.structure.items():
        inner = [_module(config.types[path], router.folder, path) for path in paths]
        routes[name] = _route(folder, [*before, *inner, *after])
    return {task: routes[name] for task, name in _route_names(config).items()}


def with_settings(route: Route, settings: ModelSettings, folders: list[Path]) -> Route:
    """Puts the layers that the settings give in place of the model's own. Their files are in one of `folders`."""
    chain = list(route.layers)

    def put(field: str, layer: Layer, *, before: tuple[type, ...]) -> None:
        places = [index for index, other in enumerate(chain) if type(other) is type(layer)]
        if len(places) > 1:
            raise settings.refusal(field, f"the model has {len(places)} such modules. Edit its modules.json instead.")
        place = next((index for index, other in enumerate(chain) if isinstance(other, before)), len(chain))
        chain[slice(places[0], places[0] + 1) if places else slice(place, place)] = [layer]

    def find(field: str) -> Path:
        name: str = getattr(settings, field)
        if path := next(filter(Path.exists, (folder / name for folder in folders)), None):
            return path
        raise settings.refusal(field, "the model has no such file or folder. Check the name.")

    if settings.pooling:
        pooling = next((layer for layer in chain if isinstance(layer, layers.Pooling)), None)
        if pooling is None:
            raise settings.refusal("pooling", "this model has no pooling to replace. Remove this.")
        put("pooling", replace(pooling, modes=[settings.pooling], is_default=False), before=())
    if settings.dense:
        path = find("dense")
        activation = read_activation(f"torch.nn.{settings.dense_activation or 'Identity'}")
        dense = _dense(path) if path.is_dir() else layers.Dense(read_weights(path, "linear.weight"), activation)
        put("dense", dense, before=(layers.LayerNorm, layers.Normalize))
    if settings.layer_norm:
        put("layer_norm", _layer_norm(find("layer_norm")), before=(layers.Normalize,))
    return replace(route, layers=tuple(chain))


def weights_file(path: Path) -> Path:
    """`path` is a module's folder, or the file itself."""
    if file := next(filter(Path.is_file, (path, *(path / name for name in _WEIGHT_FILES))), None):
        return file
    raise StartupError(f"{path} lacks the weights of its module ({_WEIGHT_FILES[0]}). Copy them too.")


def read_weights(path: Path, *needed: str) -> Weights:
    file = weights_file(path)
    try:
        weights = _read_pickle(file) if file.suffix == ".bin" else _read_safetensors(file)
    except Exception as error:  # A damaged pickle can raise anything.
        raise unreadable(file.parent, f"{file.name}: {error}") from error
    if missing := [name for name in needed if name not in weights]:
        raise unreadable(file.parent, f"{file.name} has no {missing[0]}")
    return weights


def _read_safetensors(file: Path) -> Weights:
    tensors = safetensors.tensors_in(file, safetensors.read_headers(file))
    return {name: to_float32(tensor.read()) for name, tensor in tensors.items()}


def _read_pickle(file: Path) -> Weights:
    import torch

    return {name: each.detach().float().numpy() for name, each in torch.load(file, "cpu", weights_only=True).items()}


def read_activation(name: str) -> vectors.Function:
    """From the full name of its class. No module is imported by it, since that name comes with the model."""
    if name.startswith("torch.") and (function := vectors.ACTIVATIONS.get(name.rpartition(".")[2].lower())):
        return function
    import torch

    kind = getattr(torch.nn, name.rpartition(".")[2], None)
    if not (name.startswith("torch.") and isinstance(kind, type) and issubclass(kind, torch.nn.Module)):
        raise NeedsLibraryError(f"the activation {name}")
    activation: torch.nn.Module = kind()
    if list(activation.parameters()):
        raise NeedsLibraryError(f"the activation {name}")
    activation.eval()
    return lambda inputs: activation(torch.tensor(inputs)).numpy()


def _module(name: str, folder: Path, path: str) -> Module:
    if Path(path).is_absolute() or ".." in Path(path).parts:
        raise StartupError(f"The model in {folder} has a module outside its folder, at {path}. Move it inside.")
    standard = _STANDARD.fullmatch(name)
    return Module(standard[1] if standard else name, folder / path)


def _route(folder: Path, modules: list[Module]) -> Route:
    has_first = modules[0].kind in ("Transformer", "StaticEmbedding")
    first, *rest = modules if has_first else [Module("Transformer", folder), *modules]
    return Route(first, tuple(_layer(module) for module in rest if module.kind != "Dropout"))


def _route_names(config: _Router) -> dict[str | None, str]:
    """A later entry overrides an earlier one, which gives the library's order of precedence for text."""
    mapped = {ast.literal_eval(key): name for key, name in (config.parameters.get("route_mappings") or {}).items()}
    first = next(iter(config.structure)) if config.parameters.get("allow_empty_key", True) else None
    default = "text" if "text" in config.structure else config.parameters.get("default_route") or first
    names: dict[str | None, str | None] = {None: default, **{name: name for name in config.structure}}
    if for_any_task := mapped.get((None, "text"), mapped.get((None, None))):
        names = dict.fromkeys(names, for_any_task)
    for modality in (None, "text"):
        names |= {task: name for (task, given), name in mapped.items() if task and given == modality}
    return {task: name for task, name in names.items() if name}


def _layer(module: Module) -> Layer:
    match module.kind:
        case "Pooling":
            return _pooling(module.folder / "config.json")
        case "Dense":
            return _dense(module.folder)
        case "LayerNorm":
            return _layer_norm(module.folder)
        case "Normalize":
            return layers.Normalize(*_source_and_target(read_json(module.folder / "config.json", dict)))
        case "WeightedLayerPooling":
            first_layer = read_json(module.folder / "config.json", dict).get("layer_start", 4)
            return layers.WeightedLayerPooling(
                read_weights(module.folder, "layer_weights")["layer_weights"], first_layer
            )
    raise NeedsLibraryError(f"a {module.kind} module")


def _pooling(path: Path) -> Layer:
    config = read_json(path, dict)
    flagged = [mode for flag, mode in _POOLING_FLAGS.items() if config.get(f"pooling_mode_{flag}")]
    named = config.get("pooling_mode") or flagged or "mean"
    modes = [named] if isinstance(named, str) else named
    if not config or any(mode not in layers.POOLS for mode in modes):
        raise StartupError(f"{path} is missing, or names no pooling mode that rollserve knows. Copy it with the model.")
    return layers.Pooling(modes, config.get("include_prompt", True))


def _dense(folder: Path) -> Layer:
    if not (config := read_json(folder / "config.json", dict)):
        raise StartupError(f"{folder} lacks the config.json of a Dense module. Copy it too.")
    activation = read_activation(config.get("activation_function", "torch.nn.Tanh"))
    weights = read_weights(folder, "linear.weight", *(["linear.bias"] if config.get("bias", True) else []))
    return layers.Dense(weights, activation, config.get("use_residual", False), *_source_and_target(config))


def _layer_norm(path: Path) -> Layer:
    return layers.LayerNorm(read_weights(path, "norm.weight", "norm.bias"))


def _source_and_target(config: dict[str, Any]) -> tuple[str, str]:
    source = config.get("module_input_name", VECTORS)
    return source, config.get("module_output_name") or source
