"""Gives transformers a checkpoint that it cannot read by itself, as floats."""

import copy
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from transformers import PretrainedConfig

from rollserve.engine.weights.files import Weights
from rollserve.engine.weights.quantized.methods import METHODS
from rollserve.engine.weights.tensor import Array, Quantized


def quantization_config(config: PretrainedConfig) -> Any:
    parts = (config, config.get_text_config(decoder=True))
    return next(filter(None, (getattr(part, "quantization_config", None) for part in parts)), None)


def library_problem(config: PretrainedConfig) -> str | None:
    """Why transformers cannot load this quantized model here, if it cannot."""
    from transformers.quantizers import AutoHfQuantizer  # The native runner is spared this slow import.

    try:
        quantizer = AutoHfQuantizer.from_config(copy.deepcopy(quantization_config(config)), pre_quantized=True)
        quantizer.validate_environment(device_map=None, weights_only=True)
    except Exception as error:
        return str(error).rstrip(".")
    return None


def packing_library(weights: Weights, *, on_gpu: bool) -> str | None:
    """The module with which transformers would keep these weights packed."""
    method = METHODS.get(weights.method or "")
    is_usable = method and not weights.is_renamed and (on_gpu or not method.needs_gpu)
    return method.library if method and is_usable else None


def is_read_by_us(config: PretrainedConfig, weights: Weights, *, on_gpu: bool) -> bool:
    """Otherwise transformers reads the files, and keeps any quantized weights packed."""
    if weights.is_renamed or not weights.method or weights.unknown_layout:
        return weights.is_renamed
    library = packing_library(weights, on_gpu=on_gpu)
    return not (library and find_spec(library)) or library_problem(config) is not None


def without_quantization(config: PretrainedConfig) -> PretrainedConfig:
    config = copy.deepcopy(config)
    for part in (config, config.get_text_config(decoder=True)):
        vars(part).pop("quantization_config", None)
    return config


def state_dict(
    weights: Weights, model_class: Any, config: PretrainedConfig, dtype: torch.dtype | None
) -> dict[str, Any]:
    """Without a dtype, the tensors have shapes and no data. Plain ones share the pages of their file."""
    transposed = _transposed(model_class, config) if weights.quantized else ()
    tensors = {}
    for name, tensor in (weights.tensors or {}).items():
        data = torch.empty(tensor.shape, device="meta") if dtype is None else to_torch(tensor.read())
        if isinstance(tensor, Quantized):
            data = (data.T.contiguous() if name.endswith(transposed) else data).to(dtype)
        tensors[name] = data
    return tensors


def to_torch(array: Array) -> torch.Tensor:
    is_bfloat16 = array.dtype == np.uint16
    return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16) if is_bfloat16 else torch.from_numpy(array)


def _transposed(model_class: Any, config: PretrainedConfig) -> tuple[str, ...]:
    """GPT-2's layers hold [inputs, outputs], and are quantized like any other."""
    from transformers.pytorch_utils import Conv1D

    with torch.device("meta"):
        model = model_class._from_config(copy.deepcopy(config))
    names = (name for name, module in model.named_modules() if isinstance(module, Conv1D))
    return tuple(f"{name.removeprefix(f'{model.base_model_prefix}.')}.weight" for name in names)
