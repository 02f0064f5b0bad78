"""The table of quantization methods, and the reading of a whole checkpoint with one of them."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from rollserve.engine.weights.quantized import awq, bitsandbytes, compressed_tensors, fp8, gptq
from rollserve.engine.weights.quantized.layer import Layer, LayerReader, misfit
from rollserve.engine.weights.tensor import FLOAT_TYPES, LayoutError, Plain, Tensor, UnknownLayoutError


class Method(NamedTuple):
    reader: Callable[[Mapping[str, Any]], LayerReader]  # from quantization_config
    library: str | None  # the module with which transformers keeps such weights packed
    needs_gpu: bool = False  # for that


METHODS = {
    "awq": Method(awq.reader, "gptqmodel"),
    "gptq": Method(gptq.reader, "gptqmodel"),
    "compressed-tensors": Method(compressed_tensors.reader, None),
    "fp8": Method(fp8.reader, "kernels", needs_gpu=True),
    "fbgemm_fp8": Method(fp8.reader, "fbgemm_gpu", needs_gpu=True),
    "bitsandbytes": Method(bitsandbytes.reader, "bitsandbytes"),
}
GPU_LAYOUTS = ("marlin", "gptq_marlin_24", "squeezellm")  # Only vLLM has ever read these.

# These say how to round activations and the KV cache, which we compute more exactly than that.
_FOR_ACTIVATIONS = re.compile(r"\.(activation|input|output|kv|[qkv]|prob)_(scale|scale_ub|zero_point)$")
_OF_A_LAYER = re.compile(r"\.(qweight|qzeros|scales|g_idx|SCB|weight_(packed|scale|zero_point|g_idx)\w*|weight\..+)$")
_SCALES = (".weight_scale", ".weight_scale_inv", ".qzeros", ".SCB", ".weight.absmax")


def method_of(config: Mapping[str, Any]) -> str:
    """`config` is quantization_config. Older ones tell the method only by their other fields."""
    layout = str(config.get("checkpoint_format") or config.get("format")).lower()
    if config.get("is_marlin_format") or layout in ("marlin", "marlin_24", "marlin-24"):
        return "gptq_marlin_24" if layout.endswith("24") else "marlin"
    if config.get("load_in_4bit") or config.get("load_in_8bit"):
        return "bitsandbytes"
    implied = {"w_bit": "awq", "wbits": "squeezellm", "desc_act": "gptq"}
    named = config.get("quant_method") or next((implied[key] for key in implied if key in config), "none")
    return str(getattr(named, "value", named)).lower()


def read_layers(stored: Mapping[str, Plain], config: Mapping[str, Any], *, has_values: bool) -> dict[str, Tensor]:
    """Replaces the tensors of each quantized layer with one matrix, named as its float weight would be."""
    read = reader_for(config)
    rest = {name: tensor for name, tensor in stored.items() if not _FOR_ACTIVATIONS.search(name)}
    tensors: dict[str, Tensor] = {}
    for prefix in dict.fromkeys(name.rpartition(".")[0] for name in rest):
        if matrix := read(Layer(prefix, rest, has_values=has_values)):
            tensors[f"{prefix}.weight"] = matrix
    for name, tensor in rest.items():
        is_narrow = tensor.dtype.startswith("F8") or (name.endswith(".weight") and tensor.dtype not in FLOAT_TYPES)
        if is_narrow or name in tensors or _OF_A_LAYER.search(name):
            raise misfit(tensor, f"is {tensor.dtype}, and has no place in a checkpoint of {method_of(config)}")
    return tensors | rest


def reader_for(config: Mapping[str, Any]) -> LayerReader:
    if (method := method_of(config)) not in METHODS:
        raise UnknownLayoutError(f"its quantization method is {method}")
    return METHODS[method].reader(config)


def require_unquantized(stored: Mapping[str, Plain]) -> None:
    """transformers would skip the scales, and take the codes for weights."""
    if name := next((name for name in stored if name.endswith(_SCALES)), None):
        raise LayoutError(f"{name} belongs to a quantized layer, and config.json has no quantization_config")
