"""Adapters that the peft library writes, and what that library computes with them."""

import json
import warnings

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file

from tests.support import models

KINDS = {
    "plain": {"target_modules": ["q_proj", "v_proj"]},
    "all linear": {"target_modules": "all-linear", "r": 16},
    "rslora": {"target_modules": ["up_proj", "o_proj"], "r": 5, "use_rslora": True},
    "high rank": {"target_modules": ["k_proj", "down_proj"], "r": 70, "lora_alpha": 20},
    "patterns": {
        "target_modules": "all-linear",
        "rank_pattern": {"gate_proj": 3, r"layers\.1\..*[qk]_proj": 17},
        "alpha_pattern": {"up_proj": 2, "^model.layers.0.self_attn.v_proj": 20},
    },
    "one block": {"target_modules": ["gate_proj"], "layers_to_transform": [0]},
    "dora": {"target_modules": "all-linear", "use_dora": True},
    "lora_bias": {"target_modules": ["v_proj", "up_proj", "down_proj"], "lora_bias": True},
    "vocabulary": {"target_modules": ["embed_tokens", "lm_head", "q_proj"]},
    "dora vocabulary": {"target_modules": ["embed_tokens", "lm_head"], "use_dora": True},
    "saved vocabulary": {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens", "lm_head"]},
    "saved layers": {"target_modules": ["q_proj"], "modules_to_save": ["norm", "input_layernorm", "up_proj", "k_proj"]},
}


def save_adapter(base, folder, seed=0, *, model=None, std=0.1, **config):
    """Everything that training would change is moved at random, so B is not zero."""
    torch.manual_seed(seed)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = get_peft_model(model or models.reference_model(base), LoraConfig(**(config or KINDS["all linear"])))
        with torch.no_grad():
            for name, parameter in model.named_parameters():
                if parameter.requires_grad:
                    parameter.add_(torch.randn_like(parameter) * std)
                if "lora_embedding_B" in name:
                    parameter.mul_(std)
        model.save_pretrained(folder)
    return folder


def with_adapter(base, adapter, model=None, *, merge=False):
    model = model or models.reference_model(base)
    if not adapter:
        return model
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        adapted = PeftModel.from_pretrained(model, adapter).eval()
        return adapted.merge_and_unload() if merge else adapted.base_model.model


def edit_config(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, edit):
    path = folder / "adapter_model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    edit(tensors)
    save_file(tensors, path)
