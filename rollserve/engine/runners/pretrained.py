"""Loads a transformers model whole, refusing one that would be partly random or would leave out part of its weights."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import PretrainedConfig
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.models.auto.auto_factory import _get_model_class

from rollserve.engine.runners import widening
from rollserve.engine.weights.files import Weights
from rollserve.errors import StartupError

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
_INDEX = re.compile(r"(?<=\.)\d+(?=\.)")  # of a layer or an expert, in a weight's name


def load_pretrained(
    config: PretrainedConfig,
    weights: Weights,
    *,
    num_gpus: int,
    dtype: str,
    trust_remote_code: bool,
    auto_class: Any = None,
    optional: tuple[str, ...] = (),
    bitsandbytes_bits: int = 0,
) -> Any:
    """On CPU the model is always float32: most processors only emulate narrower arithmetic, and slowly.

    `auto_class` is by default the one that generates. Weights with one of `optional` in their name may be missing.
    With `bitsandbytes_bits`, that library quantizes the weights as they are loaded.
    """
    options: dict[str, Any] = {"dtype": DTYPES.get(dtype, "auto") if num_gpus else torch.float32}
    if num_gpus > 1:
        options["device_map"] = "auto"
    if getattr(config, "attn_logit_softcapping", None):  # transformers' default attention leaves the cap out.
        options["attn_implementation"] = "eager"
    loader = auto_class or _generating_class(config)
    is_ours = widening.is_read_by_us(config, weights, on_gpu=num_gpus > 0)
    if bitsandbytes_bits:
        options["quantization_config"] = _bitsandbytes(bitsandbytes_bits, _dtype_of(options["dtype"], config))
    if num_gpus == 1 and (bitsandbytes_bits or (weights.method and not is_ours)):  # Packed layers cannot be moved.
        options["device_map"] = {"": "cuda"}
    if is_ours:
        config = widening.without_quantization(config)
        loader = _model_class(loader, config, weights.folder if trust_remote_code else None)
        options["dtype"] = _dtype_of(options["dtype"], config)
        options["state_dict"] = widening.state_dict(weights, loader, config, options["dtype"])
    else:
        options["trust_remote_code"] = trust_remote_code
    model = _load(loader, weights, optional, config=config, **options)
    if is_ours and (generation := _generation_config(model, weights)):
        model.generation_config = generation
    return (model.to("cuda") if num_gpus == 1 and "device_map" not in options else model).eval()


def check_tensors(
    config: PretrainedConfig, weights: Weights, auto_class: Any = None, optional: tuple[str, ...] = ()
) -> bool:
    """Refuses the tensors that load_pretrained() would refuse. Returns False if only loading them can tell.

    It runs transformers' own loader, with all of its renaming and tying, on tensors that have a shape and no data.
    """
    if weights.tensors is None or weights.unknown_layout:
        return False
    config = widening.without_quantization(config)
    model_class = _model_class(auto_class or _generating_class(config), config)
    if model_class.config_class is type(config.get_text_config()):  # The model is the text part of a larger one.
        config = config.get_text_config()
    empty = widening.state_dict(weights, model_class, config, None)
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # The real load logs the same warnings.
    try:
        model = _load(
            model_class, weights, optional, config=config, state_dict=empty, device_map="meta", use_kernels=False
        )
    except RuntimeError as error:
        if "meta" not in str(error).lower():
            raise
        return False  # This model computes with its weights while it is being built.
    finally:
        transformers.logging.set_verbosity(verbosity)
    generation = _generation_config(model, weights)
    if auto_class:
        return True
    if not config.is_encoder_decoder:
        _trace(model)
    elif generation and generation.decoder_start_token_id is None and generation.bos_token_id is None:
        raise ValueError("an encoder-decoder needs a decoder_start_token_id")
    return True


def _trace(model: Any) -> None:
    """Runs the model up to the end of its first layer, since some fields of a config are only validated there."""

    def stop(*_: object) -> None:
        raise StopIteration

    for module in model.modules():
        if isinstance(module, torch.nn.ModuleList) and len(module):
            module[0].register_forward_hook(stop)
    try:
        model(input_ids=torch.zeros(1, 1, dtype=torch.long, device="meta"))
    except ValueError:
        raise
    except Exception:  # Besides `stop`, many models fail because they branch on values, which these tensors lack.
        return


def without_weights(config: PretrainedConfig, loader: Any = None, trusted_folder: Path | None = None) -> Any:
    """The model's modules, whose tensors have shapes and no data. `loader` is a model's class, or an auto class."""
    config, loader = widening.without_quantization(config), loader or _generating_class(config)
    model_class = _model_class(loader, config, trusted_folder) if hasattr(loader, "_model_mapping") else loader
    with torch.device("meta"):
        model = model_class._from_config(config)
    model.tie_weights()
    return model


def describe(model: Any) -> str:
    return f"{str(model.dtype).removeprefix('torch.')} on {model.device.type}"


def _generating_class(config: PretrainedConfig) -> Any:
    return transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM


def _model_class(auto_class: Any, config: PretrainedConfig, trusted_folder: Path | None = None) -> Any:
    if trusted_folder and (own := (getattr(config, "auto_map", None) or {}).get(auto_class.__name__)):
        return get_class_from_dynamic_module(own, trusted_folder)
    return _get_model_class(config, auto_class._model_mapping)


def _dtype_of(asked: torch.dtype | str, config: PretrainedConfig) -> torch.dtype:
    return next((each for each in (asked, config.dtype) if isinstance(each, torch.dtype)), torch.float32)


def _bitsandbytes(bits: int, dtype: torch.dtype) -> Any:
    if bits == 8:
        return transformers.BitsAndBytesConfig(load_in_8bit=True)
    return transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)


def _generation_config(model: Any, weights: Weights) -> Any:
    if model.can_generate() and weights.method != "gguf" and (weights.folder / "generation_config.json").is_file():
        return transformers.GenerationConfig.from_pretrained(weights.folder)
    return getattr(model, "generation_config", None)


def _load(loader: Any, weights: Weights, optional: tuple[str, ...], **options: Any) -> Any:
    folder = weights.folder
    model, outcome = loader.from_pretrained(
        None if "state_dict" in options else folder,
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # They are refused below, with a better message.
        **options,
    )
    if misfits := sorted(key if isinstance(key, str) else key[0] for key in outcome["mismatched_keys"]):
        raise StartupError(
            f"The weights in {folder} do not fit its config.json: {misfits[0]} has another shape. "
            "Check that the two belong together."
        )
    if missing := sorted(key for key in outcome["missing_keys"] if not any(part in key for part in optional)):
        raise StartupError(
            f"The checkpoint in {folder} lacks {len(missing)} of the weights that {type(model).__name__} needs, such "
            f"as {missing[0]}, so its output would be random. Check option.task, and that config.json fits the weights."
        )
    if unused := sorted(_dropped_weights(model, set(outcome["unexpected_keys"]) - weights.spare_biases)):
        raise StartupError(
            f"The checkpoint in {folder} has {len(unused)} weights that its config.json leaves no place for, such as "
            f"{unused[0]}, so its output would be wrong. Check that the two belong together, and the number of layers."
        )
    return model


def _dropped_weights(model: Any, unexpected: Iterable[str]) -> Iterator[str]:
    """Finds the weights of further layers or experts, and biases that a layer lacks. Other heads are harmless."""
    prefix = f"{model.base_model_prefix}."
    modules = {name.removeprefix(prefix): module for name, module in model.named_modules()}
    kinds = {_INDEX.sub("N", name.removeprefix(prefix)) for name, _ in model.named_parameters()}
    # Some checkpoints end with extra layers that only draft tokens for speculative decoding.
    config = model.config.get_text_config()
    num_drafting = getattr(config, "num_nextn_predict_layers", None) or 0
    drafting = tuple(f"layers.{config.num_hidden_layers + index}." for index in range(num_drafting))
    for name in unexpected:
        path = name.removeprefix(prefix)
        layers = [path[: index.end()] for index in _INDEX.finditer(path)]
        is_further = any(layer not in modules for layer in layers) and _INDEX.sub("N", path) in kinds
        is_bias = path.endswith(".bias") and isinstance(modules.get(path.removesuffix(".bias")), torch.nn.Linear)
        if layers and (is_further or is_bias) and not path.startswith(drafting):
            yield name
