"""Finds and loads a scikit-learn or XGBoost model's file, in the formats of DJL's handlers."""

import os
import pickle
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollserve.config.model import ModelConfig, ModelSettings
from rollserve.errors import StartupError
from rollserve.handlers.vendor.library import Library


def _library(distribution: str, module: str, probe: str) -> Library:
    remedy = f"Install the extra `rollserve[scripts]`, or add the line `{distribution}` to requirements.txt."
    return Library(distribution, module, probe, remedy)


_JOBLIB = _library("joblib", "joblib", "load")
_SKLEARN = _library("scikit-learn", "sklearn", "clone")
_SKOPS = _library("skops", "skops.io", "load")
_XGBOOST = _library("xgboost", "xgboost", "Booster")


def _load_skops(file: Path, settings: ModelSettings) -> Any:
    return _SKOPS.load().load(file, trusted=_trusted_types(settings))


def _load_joblib(file: Path, _: ModelSettings) -> Any:
    return _JOBLIB.load().load(file)


def _load_pickle(file: Path, _: ModelSettings) -> Any:
    with file.open("rb") as content:
        return pickle.load(content)


def _load_booster(file: Path, _: ModelSettings) -> Any:
    return _XGBOOST.load().Booster(model_file=file)


@dataclass(frozen=True)
class Format:
    suffixes: tuple[str, ...]
    load: Callable[[Path, ModelSettings], Any]
    is_secure: bool = False


@dataclass(frozen=True)
class Framework:
    library: Library
    formats: dict[str, Format]  # the first is the default
    reads_bare_variables: bool = False  # MODEL_FORMAT and TRUST_INSECURE_MODEL_FILES, without OPTION_


SKLEARN = Framework(
    _SKLEARN,
    {
        "skops": Format((".skops",), _load_skops, is_secure=True),
        "joblib": Format((".joblib", ".jl"), _load_joblib),
        "pickle": Format((".pkl", ".pickle"), _load_pickle),
        "cloudpickle": Format((".pkl", ".pickle", ".cloudpkl"), _load_pickle),
    },
)
XGBOOST = Framework(
    _XGBOOST,
    {
        "json": Format((".json",), _load_booster, is_secure=True),
        "ubj": Format((".ubj",), _load_booster, is_secure=True),
        "pickle": Format((".pkl", ".pickle"), _load_pickle),
        "xgb": Format((".xgb", ".model", ".bst"), _load_booster),
    },
    reads_bare_variables=True,
)
BY_ENTRYPOINT = {"djl_python.sklearn_handler": SKLEARN, "djl_python.xgboost_handler": XGBOOST}


def implied_by_files(model: ModelConfig) -> Framework | None:
    """As in DJL, a file named after the model selects scikit-learn, if nothing else in the folder could serve."""
    if not model.folder or model.settings.entrypoint or model.settings.model_id or model.sagemaker_script:
        return None
    folder = Path(model.folder)
    stems = {file.stem for kind in SKLEARN.formats.values() for file in _files(folder, kind)}
    return SKLEARN if stems & {"model", model.name, folder.name} and not (folder / "config.json").exists() else None


@dataclass(frozen=True)
class ModelFile:
    path: Path
    format_name: str
    framework: Framework
    settings: ModelSettings

    def load(self) -> Any:
        try:
            return self.framework.formats[self.format_name].load(self.path, self.settings)
        except (StartupError, ImportError, MemoryError):
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {str(error).partition('Stack trace:')[0].strip().rstrip('.')}"
            raise StartupError(
                f"{self.path} cannot be loaded as {self.format_name} by {self.framework.library.label} ({cause}). "
                "Check option.model_format, or pin the version that saved the file in requirements.txt."
            ) from error


def has_model_file(framework: Framework, model: ModelConfig) -> bool:
    return bool(_files(Path(model.folder or "."), framework.formats[_format_name(framework, model.settings)]))


def find_model_file(framework: Framework, model: ModelConfig) -> ModelFile:
    """Refuses whatever can be told without loading the file."""
    folder, settings = Path(model.folder or "."), model.settings
    name = _format_name(framework, settings)
    kind = framework.formats[name]
    if len(files := _files(folder, kind)) > 1:
        names = ", ".join(file.name for file in files)
        raise StartupError(f"{folder} has several {name} files ({names}). Keep only the model's.")
    if not files:
        other = next((other for other, each in framework.formats.items() if _files(folder, each)), None)
        remedy = f"Set option.model_format={other}" if other else "Add one, or load the model in an @init_handler"
        raise StartupError(f"{folder} has no {name} file ({', '.join(f'*{end}' for end in kind.suffixes)}). {remedy}.")
    if not (kind.is_secure or _trusts_insecure_files(framework, settings)):
        raise StartupError(
            f"{files[0]} is in the format {name}, which can run any code when it is loaded. If you trust the file, set "
            f"option.trust_insecure_model_files=true. Otherwise save the model as {next(iter(framework.formats))}."
        )
    framework.library.load()
    if name == "skops":
        _check_types(files[0], settings)
    return ModelFile(files[0], name, framework, settings)


def _files(folder: Path, kind: Format) -> list[Path]:
    """Archives made on macOS have a hidden twin of each file."""
    return sorted(file for file in folder.iterdir() if file.suffix in kind.suffixes and not file.name.startswith("."))


def _format_name(framework: Framework, settings: ModelSettings) -> str:
    name = settings.model_format or _bare_variable("MODEL_FORMAT", framework) or next(iter(framework.formats))
    if name not in framework.formats:
        raise settings.refusal("model_format", f"the format {name} is not one of {', '.join(framework.formats)}.")
    return name


def _trusts_insecure_files(framework: Framework, settings: ModelSettings) -> bool:
    if "trust_insecure_model_files" in settings.given:
        return settings.trust_insecure_model_files
    return _bare_variable("TRUST_INSECURE_MODEL_FILES", framework).lower() == "true"


def _bare_variable(name: str, framework: Framework) -> str:
    return os.environ.get(name, "") if framework.reads_bare_variables else ""


def _trusted_types(settings: ModelSettings) -> list[str]:
    return (settings.skops_trusted_types or "").replace(",", " ").split()


def _check_types(file: Path, settings: ModelSettings) -> None:
    skops = _SKOPS.load()
    if not zipfile.is_zipfile(file):  # It is damaged, which loading reports, or `check` has not fetched it.
        return
    if untrusted := sorted({*skops.get_untrusted_types(file=file)} - {*_trusted_types(settings)}):
        raise StartupError(
            f"{file} holds types that skops does not trust: {','.join(untrusted)}. If you trust them, add them to "
            "option.skops_trusted_types."
        )
