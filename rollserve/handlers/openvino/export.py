"""Recognises a model in OpenVINO's format, and exports a checkpoint to it."""

import importlib.metadata
import logging
import re
import shlex
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

from rollserve.config.model import ModelSettings
from rollserve.errors import StartupError
from rollserve.handlers.backend import LoadContext
from rollserve.handlers.checkpoint.files import Checkpoint, fingerprint
from rollserve.handlers.vendor.library import extra_remedy
from rollserve.sources.cache import cached

logger = logging.getLogger(__name__)

_GRAPH = "openvino_model.xml"
_EXPORT = ("export", "openvino", "--task", "text-generation-with-past")
_EXCEPTION = re.compile(r"^[\w.]+(?:Error|Exception): .*", re.MULTILINE)
_QUANTIZED_TYPES = {"i8", "u8", "i4", "u4", "nf4", "f4e2m1", "f8e4m3", "f8e5m2"}


def is_exported(folder: Path) -> bool:
    return (folder / _GRAPH).is_file()


def is_quantized(folder: Path) -> bool:
    constants = (layer.find("data") for layer in _layers(folder) if layer.get("type") == "Const")
    return any(data is not None and data.get("element_type") in _QUANTIZED_TYPES for data in constants)


def check(model: Checkpoint, settings: ModelSettings) -> None:
    """Raises StartupError unless the model is an export that can be served, or can be made into one."""
    if is_exported(model.folder):
        _check_export(model.folder, settings)
    elif (model.folder / "openvino_config.json").is_file():
        raise StartupError(
            f"{model.name} is an OpenVINO export, but its {_GRAPH} is not here. If it is on the Hub, fetch it with "
            f"`hf download {model.name} --local-dir FOLDER`, and serve that folder."
        )
    else:
        _exporter_version()


def exported(model: Checkpoint, context: LoadContext) -> Path:
    """Returns the cached export, which the first start makes."""
    settings = context.model.settings
    checkpoint, weight_format = model.fetch_folder(), _weight_format(model, settings)
    arguments = [*_EXPORT, "--model", str(checkpoint), "--library", "transformers", "--weight-format", weight_format]
    arguments += ["--disable-convert-tokenizer", *(["--trust-remote-code"] if settings.trust_remote_code else [])]
    if weight_format == "int4":  # The exporter otherwise needs widths that are multiples of 128.
        arguments += ["--group-size-fallback", "adjust"]

    def fill(folder: Path) -> None:
        context.report(f"exporting {model.name} to OpenVINO in {weight_format}, once")
        # The exporter gets its own process, since it patches transformers and does not give its memory back.
        command = [sys.executable, "-P", "-m", "optimum.commands.optimum_cli", *arguments, str(folder)]
        result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
        if result.returncode or not is_exported(folder):
            logger.info("the exporter said:\n%s", result.stdout)
            errors = _EXCEPTION.findall(result.stdout) or ["the log has its output"]
            cause = "it was killed, which often means that memory ran out" if result.returncode < 0 else errors[-1]
            raise StartupError(
                f"optimum-intel {_exporter_version()} could not export {model.name}: {cause.rstrip('.')}. "
                "Serve a folder that was exported elsewhere, or use option.entryPoint=huggingface."
            )

    return cached("openvino", f"{_exporter_version()} {arguments} {fingerprint(checkpoint)}", fill)


def _check_export(folder: Path, settings: ModelSettings) -> None:
    if not (folder / _GRAPH).with_suffix(".bin").is_file():
        raise StartupError(f"{folder} has {_GRAPH} but not its weights, openvino_model.bin. Copy the whole export.")
    layers = list(_layers(folder))
    if not any(layer.get("type") == "ReadValue" for layer in layers):
        inputs = (port for layer in layers if layer.get("type") == "Parameter" for port in layer.iter("port"))
        num_inputs = sum("past_key_values" in port.get("names", "") for port in inputs)
        problem = f"takes its KV cache as {num_inputs} past_key_values inputs" if num_inputs else "has no KV cache"
        raise StartupError(
            f"The export in {folder} is stateless: it {problem}, and continuous batching needs a stateful one. "
            f"Make that with `optimum-cli {shlex.join(_EXPORT)} --model CHECKPOINT FOLDER`, without "
            "--disable-stateful; or serve the checkpoint itself, which is exported on the first start."
        )
    for field in ("quantize", "dtype"):
        if entry := settings.given.get(field):
            logger.warning("%s: %s has no effect on a model that is exported already", entry.source, entry.shown)


def _weight_format(model: Checkpoint, settings: ModelSettings) -> str:
    if settings.quantize not in (None, "none"):
        return settings.quantize
    if settings.dtype != "auto":
        return "fp16" if settings.dtype == "bf16" else settings.dtype  # the exporter's only 16-bit format
    return "fp16" if model.saved_dtype in ("float16", "bfloat16") else "fp32"


def _exporter_version() -> str:
    try:
        return importlib.metadata.version("optimum-intel")
    except importlib.metadata.PackageNotFoundError:
        raise StartupError(
            f"Exporting a checkpoint needs optimum-intel, which is not installed. {extra_remedy('openvino')}"
        ) from None


def _layers(folder: Path) -> Iterator[ElementTree.Element]:
    try:
        return ElementTree.parse(folder / _GRAPH).iter("layer")
    except (OSError, ElementTree.ParseError) as error:
        raise StartupError(f"Cannot read {folder / _GRAPH}: {error}. Copy or export the model again.") from error
