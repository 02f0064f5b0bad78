"""Finds a model's ONNX file, and opens it with ONNX Runtime."""

import logging
from collections.abc import Collection
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath
from typing import Any

from rollserve.config.model import ModelSettings
from rollserve.errors import StartupError
from rollserve.protocol import Placement

logger = logging.getLogger(__name__)

_OTHER_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin", "*0_*/model*.safetensors", "*0_*/pytorch_model*.bin")
_JVM_FORMATS = {"*.pt": "TorchScript", "saved_model.pb": "a TensorFlow model", "*-symbol.json": "an MXNet model"}
_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"


def choose_onnx_file(files: Collection[str], folder_name: str, settings: ModelSettings) -> str | None:
    """The one of a model's `files` to serve, or None if transformers' weights serve."""
    graphs = sorted(name for name in files if name.endswith(".onnx"))
    has_weights = any(fnmatch(name, pattern) for name in files for pattern in _OTHER_WEIGHTS)
    if not graphs or (has_weights and settings.engine != "OnnxRuntime"):
        return None
    named = (settings.model_name or folder_name).removesuffix(".onnx")
    # DJL's converter writes model.onnx, whatever it puts in option.modelName.
    candidates = (f"{named}.onnx", f"onnx/{named}.onnx" if settings.model_name else "", "model.onnx")
    if chosen := next((name for name in candidates if name in graphs), None):
        return chosen
    if has_weights:  # DJL would export them, which gives the same numbers.
        return None
    if not settings.model_name and (len(graphs) == 1 or "onnx/model.onnx" in graphs):
        return graphs[0] if len(graphs) == 1 else "onnx/model.onnx"
    names = ", ".join(PurePosixPath(name).stem for name in graphs)
    raise settings.refusal("model_name", f"Set option.modelName to one of the model's ONNX files: {names}.")


def refuse_jvm_formats(files: Collection[str], name: str) -> None:
    """Names the format of a model that has nothing else to serve."""
    if any(fnmatch(file, pattern) for file in files for pattern in (*_OTHER_WEIGHTS, "*.safetensors", "adapter_*")):
        return
    for pattern, kind in _JVM_FORMATS.items():
        if file := next((file for file in sorted(files) if fnmatch(file, pattern)), None):
            raise StartupError(
                f"{name} holds {file}, and no built-in handler loads {kind}. Serve the Hugging Face checkpoint that it "
                "was made from, export it to ONNX, or load it in a model.py with engine=Python."
            )


def open_session(file: Path, placement: Placement) -> Any:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    has_cuda = _CUDA in onnxruntime.get_available_providers()
    if placement.gpus and not has_cuda:
        logger.warning("%s runs on the CPU; to use the GPU, install onnxruntime-gpu in place of onnxruntime", file.name)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = placement.num_threads
    try:
        return onnxruntime.InferenceSession(file, options, [_CUDA, _CPU] if placement.gpus and has_cuda else [_CPU])
    except Exception as error:  # Its errors have no common class.
        raise StartupError(
            f"ONNX Runtime cannot load {file}: {str(error).rstrip('.')}. Copy or export it again."
        ) from error
