"""Quantizes a checkpoint with other people's code, and saves beside it what their code dequantizes it to.

AutoRound packs and unpacks GPTQ and AWQ. compressed-tensors and bitsandbytes write their own formats, and torch
rounds to FP8. Each writer takes the checkpoint and a folder to fill, and returns the dequantized weights.
"""

import json
import shutil
import zlib
from functools import partial

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

_KEPT = ("embed_tokens", "lm_head", "wte", "wpe", ".gate.weight")


def quantize(source, folder, writer):
    """Returns the quantized checkpoint, and a float one with the weights that it stands for."""
    quantized, reference = folder / "quantized", folder / "dequantized"
    for each in (quantized, reference):
        shutil.copytree(source, each, ignore=shutil.ignore_patterns("*.safetensors", "onnx", "runs"))
    weights = {name: tensor.float() for name, tensor in load_file(source / "model.safetensors").items()}
    widened = {name: tensor.contiguous() for name, tensor in writer(source, quantized).items()}
    assert widened
    save_file(weights | widened, reference / "model.safetensors", {"format": "pt"})
    return quantized, reference


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


def edit_tensors(folder, edit):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")


def by_layer(config, quantize_layer, source, folder):
    tensors, widened = load_file(source / "model.safetensors"), {}
    for name in [name for name, each in tensors.items() if each.ndim == 2 and not any(part in name for part in _KEPT)]:
        prefix, flip = (
            name.removesuffix(".weight"),
            torch.t if ".c_" in name else torch.clone,
        )  # GPT-2's are transposed.
        parts, weight = quantize_layer(prefix, flip(tensors.pop(name).float()))
        tensors = {f"{prefix}.{suffix}": part.contiguous() for suffix, part in parts.items()} | tensors
        widened[name] = flip(weight)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    edit_config(folder, quantization_config=config)
    return widened


def _round_to_nearest(weight, bits, group_size, sym):
    """Returns the layer, and its scales and zero points as [outputs, groups]."""
    groups = weight.split(weight.shape[1] if group_size < 0 else group_size, dim=1)
    low, high = (torch.stack([each(group, dim=1) for group in groups], dim=1) for each in (torch.amin, torch.amax))
    low, high = (-torch.maximum(-low, high), torch.maximum(-low, high)) if sym else (low, high)
    scales = ((high - low).clamp(min=1e-4) / (2**bits - 1)).half().float()
    zeros = torch.full_like(scales, 2 ** (bits - 1)) if sym else (-low / scales).round().clamp(1, 2**bits - 1)
    linear = torch.nn.Linear(*weight.shape[::-1], bias=False)
    linear.weight.data = weight
    return linear, scales, zeros


def awq(group_size=128):
    def quantize_layer(_, weight):
        from auto_round.export.export_to_awq.utils import WQLinear_GEMM, dequantize_gemm

        linear, scales, zeros = _round_to_nearest(weight, 4, group_size, sym=False)
        packed = WQLinear_GEMM.from_linear(linear, 4, group_size, scales=scales.T, zeros=zeros.T, device="cpu")
        return packed.state_dict(), dequantize_gemm(packed.qweight, packed.qzeros, scales.T, 4, packed.group_size).T

    config = {"quant_method": "awq", "bits": 4, "group_size": group_size, "zero_point": True, "version": "GEMM"}
    return partial(by_layer, config, quantize_layer)


def gptq(bits=4, group_size=128, *, sym=True, version="gptq", order_by=None, dynamic=None):
    """With `order_by`, the inputs are shuffled among the groups, alike in the layers for which it gives one text."""

    def quantize_layer(name, weight):
        from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

        own = next((each for part, each in (dynamic or {}).items() if part.strip(".*") in name), {})
        width, size, num_inputs = own.get("bits", bits), own.get("group_size", group_size), weight.shape[1]
        seed = torch.Generator().manual_seed(zlib.crc32(order_by(name).encode())) if order_by else None
        order = torch.randperm(num_inputs, generator=seed) if order_by else torch.arange(num_inputs)
        linear, scales, zeros = _round_to_nearest(weight[:, order], width, size, sym)
        kind = type(
            "Layer", ((qlinear_torch_zp if version == "gptq" else qlinear_torch).QuantLinear,), {"device": "cpu"}
        )
        packed = kind(width, size, num_inputs, len(weight), bias=True)
        packed.pack(linear, scales, zeros, device="cpu")
        parts, places = packed.state_dict(), order.argsort()
        if order_by:  # The packer takes the inputs group by group, and the file has them in the model's order.
            shifts = torch.arange(0, 32, width, dtype=torch.int32)[:, None]
            codes = (packed.qweight[:, None] >> shifts & 2**width - 1).flatten(0, 1)[places]
            parts["qweight"] = (codes.unflatten(0, (-1, len(shifts))) << shifts).sum(dim=1).int()
        whole = kind(
            width, size, len(scales[0]) * packed.group_size, len(weight), bias=False
        )  # It unpacks whole groups.
        whole.qweight[: len(packed.qweight)], whole.qzeros, whole.scales = packed.qweight, packed.qzeros, scales.T
        return parts | {"g_idx": (places // packed.group_size).int()}, whole(torch.eye(whole.infeatures))[places].T

    config = {"quant_method": "gptq", "bits": bits, "group_size": group_size, "sym": sym, "desc_act": bool(order_by)}
    return partial(by_layer, config | {"checkpoint_format": version, "dynamic": dynamic}, quantize_layer)


def fp8(block=None, *, method="fp8"):
    def quantize_layer(_, weight):
        rows, columns = block or (1 if method == "fbgemm_fp8" else weight.shape[0], weight.shape[1])
        scales = torch.nn.functional.max_pool2d(weight.abs()[None], (rows, columns), ceil_mode=True)[0] / 448
        spread = scales.repeat_interleave(rows, 0).repeat_interleave(columns, 1)[: len(weight), : weight.shape[1]]
        codes = (weight / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
        own = {"weight_scale_inv": scales} if block else {"weight_scale": scales if rows == 1 else scales.reshape(())}
        return {"weight": codes, "input_scale": torch.tensor(0.5), **own}, codes.float() * spread

    config = {"quant_method": method, "activation_scheme": "static", "weight_block_size": block}
    return partial(by_layer, config, quantize_layer)


def compressed_tensors(preset, **changes):
    def write(source, folder):
        from compressed_tensors import ModelCompressor, quantization as library
        from compressed_tensors.quantization.utils import calculate_qparams

        model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).requires_grad_(False)
        scheme = library.preset_name_to_scheme(preset, ["Linear"])
        scheme.weights = arguments = scheme.weights.model_copy(update=changes)
        config = library.QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
        library.apply_quantization_config(model, config, show_progress=False)
        layers = {name: module for name, module in model.named_modules() if hasattr(module, "weight_scale")}
        for module in layers.values():
            weight, grid = module.weight[None], module.weight_scale.shape
            whole = (1 if arguments.strategy != "tensor" else weight.shape[1], arguments.group_size or weight.shape[2])
            pool = partial(
                torch.nn.functional.max_pool2d, kernel_size=arguments.block_structure or whole, ceil_mode=True
            )
            scale, zero = calculate_qparams(-pool(-weight).reshape(grid), pool(weight).reshape(grid), arguments)
            module.weight_scale.copy_(scale)
            module.weight_zero_point.copy_(zero)
            if hasattr(module, "input_scale"):
                module.input_scale.fill_(0.5)
        compressor = ModelCompressor.from_pretrained_model(model)
        compressor.compress_model(model)
        model.save_pretrained(folder)
        compressor.update_config(folder)
        compressor.decompress_model(model)
        return {f"{name}.weight": module.weight.data for name, module in layers.items()}

    return write


def bitsandbytes(kind, *, nested=False):
    def write(source, folder):
        import bitsandbytes as library

        own = {"load_in_4bit": True, "bnb_4bit_quant_type": kind, "bnb_4bit_use_double_quant": nested}
        config = BitsAndBytesConfig(**{"load_in_8bit": True} if kind == "int8" else own)
        model = AutoModelForCausalLM.from_pretrained(source, quantization_config=config, dtype=torch.float32)
        model.save_pretrained(folder)

        def widen(weight):
            if kind == "int8":
                return library.functional.int8_vectorwise_dequant(weight.data, weight.SCB)
            return library.functional.dequantize_4bit(weight.data, weight.quant_state)

        kinds = library.nn.Params4bit | library.nn.Int8Params
        return {name: widen(weight) for name, weight in model.named_parameters() if isinstance(weight, kinds)}

    return write
