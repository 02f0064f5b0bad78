"""Reads the whole configuration once, and sets the order of precedence."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from rollserve.config import kinds
from rollserve.config.compat import suggestion
from rollserve.config.discovery import find_models, model_root
from rollserve.config.entries import Entry, fold
from rollserve.config.environment import Environment
from rollserve.config.model import ModelConfig, resolve_model
from rollserve.config.properties import read_properties
from rollserve.config.schema import parse
from rollserve.config.server import ServerSettings, resolve_server
from rollserve.config.specs import ModelSpec
from rollserve.errors import StartupError

_PROPERTIES = "serving.properties"


@dataclass(frozen=True)
class Flags:
    """The command line."""

    model: str | None = None
    host: str | None = None
    port: str | None = None
    model_store: str | None = None
    models: Sequence[str] = ()
    config_file: str | None = None
    defaults: Sequence[Entry] = ()  # server settings of the lowest precedence


@dataclass(frozen=True)
class Deployment:
    server: ServerSettings
    specs: list[ModelSpec]  # to load at start-up
    environment: Environment
    has_gpus: bool

    @property
    def models(self) -> list[ModelConfig]:
        return [self.configure(spec) for spec in self.specs]

    def configure(self, spec: ModelSpec) -> ModelConfig:
        """A remote model has only the settings of the environment until it has been fetched."""
        folder = spec.folder and model_root(spec.folder)
        file, notes = _model_file(folder) if folder else ([], [])
        on_cpu = any(entry.key == "load_on_devices" and entry.value == kinds.CPU for entry in (*spec.overrides, *file))
        entries = [
            *spec.overrides,
            *self.environment.model_overrides(),
            *_for_device(file, "gpu" if self.has_gpus and not on_cpu else "cpu"),
            *self.environment.model_options(),
            *spec.fallbacks,
            *self.server.model_defaults,
        ]
        model = ModelConfig(spec.name, spec.version, str(folder) if folder else None, resolve_model(entries))
        if not (model.has_user_code or spec.remote):
            model = dataclasses.replace(model, settings=resolve_model([*entries, *self.environment.built_in_options()]))
        settings = model.settings
        model = model.with_settings(
            notes=(*notes, *settings.notes, *suggestion(entries, has_user_code=model.has_user_code))
        )
        if settings.problems and not (model.has_user_code or spec.remote):
            raise StartupError(settings.problems[0])
        return model


def load_deployment(flags: Flags, environ: Mapping[str, str], *, has_gpus: bool = False) -> Deployment:
    environment = Environment(environ)
    store = Entry("model_store", flags.model_store or "", "--model-store")
    models = Entry("load_models", ",".join(flags.models), "--models")
    entries = [*environment.server(), store, models, *_config_file(flags, environment)]
    given = {fold(entry.key) for entry in entries if entry.value}
    server = resolve_server([*entries, *(entry for entry in flags.defaults if fold(entry.key) not in given)])
    server = _with_host_and_port(server, flags, environment)
    return Deployment(server, find_models(server, environment, flags.model), environment, has_gpus)


def _config_file(flags: Flags, environment: Environment) -> list[Entry]:
    if flags.config_file:
        return read_properties(Path(flags.config_file))
    if home := environment.entry("MODEL_SERVER_HOME"):
        for path in (Path(home.value, "conf/config.properties"), Path(home.value, "config.properties")):
            if path.is_file():
                return read_properties(path)
    return []


def _with_host_and_port(server: ServerSettings, flags: Flags, environment: Environment) -> ServerSettings:
    """A host or port given on its own overrides that part of the address from any other source."""
    port = Entry("port", flags.port, "--port") if flags.port else environment.entry("SAGEMAKER_BIND_TO_PORT", "port")
    if not flags.host and not port:
        return server
    address = kinds.Address(
        flags.host.strip("[]") if flags.host else server.inference_address.host,
        parse(port, kinds.integer(0, 65535)) if port else server.inference_address.port,
        is_secure=server.inference_address.is_secure,
    )
    source = " and ".join(filter(None, ["--host" if flags.host else "", port.source if port else ""]))
    given = server.given | {"inference_address": Entry("inference_address", str(address), source, is_public=True)}
    return dataclasses.replace(server, inference_address=address, given=given)


def _model_file(folder: Path) -> tuple[list[Entry], list[str]]:
    """Returns the entries of serving.properties or, if it is missing, warnings about misnamed files."""
    if (folder / _PROPERTIES).exists():
        return read_properties(folder / _PROPERTIES), []
    near_misses = sorted(path for path in folder.iterdir() if path.name.lower().removesuffix(".txt") == _PROPERTIES)
    return [], [f"{path} is not read; rename it to {_PROPERTIES}" for path in near_misses]


def _for_device(entries: list[Entry], device: str) -> list[Entry]:
    """`gpu.minWorkers` overrides `minWorkers` on a GPU and is ignored elsewhere; likewise `cpu.`."""
    specific = [dataclasses.replace(e, key=e.key[4:]) for e in entries if e.key.lower().startswith(f"{device}.")]
    return [*specific, *(entry for entry in entries if not entry.key.lower().startswith(("cpu.", "gpu.")))]
