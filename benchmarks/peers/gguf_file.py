"""Writes a checkpoint as a GGUF file, so that llama.cpp can serve the same weights. The tests use it too."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoTokenizer

from rollserve.engine.runners import rope

_ARCHITECTURES = {"mixtral": "llama", "qwen3_moe": "qwen3moe", "gemma3_text": "gemma3"}  # where the names differ
_INTERLEAVED = ("llama", "granite", "smollm3")  # GGUF rotates neighbours there, and the checkpoint halves.
_KEYS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.scale": "attention_multiplier",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
}


def write_gguf(checkpoint: Path, target: Path, kind: str = "F16", **writer_options: Any) -> None:
    """The tokenizer must split text as SmolLM2's does."""
    config = AutoConfig.from_pretrained(checkpoint)
    writer = gguf.GGUFWriter(target, _ARCHITECTURES.get(config.model_type, config.model_type), **writer_options)
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    for key, field in _KEYS.items():
        if value := getattr(config, field, None):
            (writer.add_float32 if isinstance(value, float) else writer.add_uint32)(f"{writer.arch}.{key}", value)
    writer.add_key_length(head_dim)
    writer.add_value_length(head_dim)
    _add_rope(writer, config, head_dim)
    _add_tokenizer(writer, checkpoint)
    for name, tensor in _tensors(checkpoint, writer.arch, config.num_hidden_layers, head_dim):
        own = gguf.GGMLQuantizationType["F32" if tensor.ndim == 1 or "ffn_gate_inp" in name else kind]
        writer.add_tensor(name, gguf.quantize(tensor.contiguous().numpy(), own), raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_rope(writer: gguf.GGUFWriter, config: Any, head_dim: int) -> None:
    rotary = rope.rope_parameters(config)
    writer.add_rope_dimension_count(int(head_dim * rotary.get("partial_rotary_factor", 1)))
    writer.add_rope_freq_base(rotary["rope_theta"])
    if rotary["rope_type"] == "llama3":
        plain = rotary["rope_theta"] ** (-torch.arange(0, head_dim, 2) / head_dim)
        writer.add_tensor("rope_freqs.weight", (plain / rope.frequencies(config, head_dim)[0]).numpy())
    elif rotary["rope_type"] != "default":
        writer.add_rope_scaling_type(gguf.RopeScalingType(rotary["rope_type"]))
        writer.add_rope_scaling_factor(rotary["factor"])
        if original := rotary.get("original_max_position_embeddings"):
            writer.add_rope_scaling_orig_ctx_len(original)


def _add_tokenizer(writer: gguf.GGUFWriter, checkpoint: Path) -> None:
    tokenizer, model = (
        AutoTokenizer.from_pretrained(checkpoint),
        json.loads((checkpoint / "tokenizer.json").read_text()),
    )
    tokens = sorted(model["model"]["vocab"], key=model["model"]["vocab"].get)
    special = {token["content"] for token in model["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if token in special else gguf.TokenType.NORMAL for token in tokens])
    merges = [pair if isinstance(pair, str) else " ".join(pair) for pair in model["model"]["merges"]]
    writer.add_token_merges(merges or ["<s> <s>"])  # llama.cpp wants one, even if it can never apply.
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
    writer.add_chat_template(tokenizer.chat_template)


def _tensors(checkpoint: Path, architecture: str, num_layers: int, head_dim: int) -> Iterator[tuple[str, torch.Tensor]]:
    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(kind, num_layers)
    experts: defaultdict[str, dict[int, torch.Tensor]] = defaultdict(dict)
    for name, stored in load_file(checkpoint / "model.safetensors").items():
        tensor = stored.float() + (architecture.startswith("gemma") and name.endswith("norm.weight"))
        if architecture in _INTERLEAVED and name.split(".")[-2] in ("q_proj", "k_proj"):
            tensor = tensor.unflatten(0, (-1, 2, head_dim // 2)).transpose(1, 2).flatten(0, 2)
        if expert := re.fullmatch(r"(.*\.experts)\.(\d+)(\..*)", name):
            whole = expert[1] + expert[3]
            experts[whole.replace("model.", "") if "block_sparse_moe" in whole else whole][int(expert[2])] = tensor
        else:
            yield names.get_name(name, try_suffixes=(".weight", ".bias")), tensor
    for name, parts in experts.items():
        whole = names.get_name(name.replace("block_sparse_moe", "feed_forward"), try_suffixes=(".weight",))
        yield whole, torch.stack([parts[index] for index in sorted(parts)])
