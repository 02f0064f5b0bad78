"""Small real models from the Hub, and tiny ones with random weights."""

import functools
import os
import shutil
from pathlib import Path

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
DISTILGPT2 = "distilbert/distilgpt2"
PYTHIA = "EleutherAI/pythia-70m"
FLAN_T5 = "google/flan-t5-small"
SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SQUAD = "distilbert/distilbert-base-cased-distilled-squad"
DISTILBERT = "distilbert/distilbert-base-uncased"
NER = "dslim/bert-base-NER"
NLI = "cross-encoder/nli-MiniLM2-L6-H768"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
RESNET = "microsoft/resnet-50"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
WHISPER = "openai/whisper-tiny"

# Odd on purpose: none of these fills a vector, a strip or a quantization group.
TINY = {
    "vocab_size": 211,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 256,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


@functools.cache
def download(model_id):
    from huggingface_hub import snapshot_download

    patterns = ["*.json", "*.txt", "*.model", "model.safetensors"]
    return Path(snapshot_download(model_id, allow_patterns=patterns, ignore_patterns=["onnx/*", "coreml/*", "runs/*"]))


def save_tiny(folder, model_type, dtype="float32", **overrides):
    import torch
    from transformers import AutoConfig

    config = AutoConfig.for_model(model_type, **{k: v for k, v in (TINY | overrides).items() if v is not ...})
    torch.manual_seed(0)
    randomize(_auto_class(config).from_config(config)).to(getattr(torch, dtype)).save_pretrained(folder)
    return folder


def save_tiny_chat(folder, **overrides):
    """A tiny Llama with SmolLM2's tokenizer and chat template."""
    save_tiny(folder, "llama", vocab_size=49152, **overrides)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(download(SMOLLM) / name, folder)
    return folder


def randomize(model):
    """Every parameter, norms and biases too, so that a runner which skips one gives other tokens."""
    import torch

    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.dim() == 1:
                parameter.add_(torch.randn_like(parameter) * 0.2)
            elif "A_log" not in name:
                parameter.normal_(std=0.2)
    return model


def erase_values(path):
    """Leaves a safetensors file its header and its size."""
    size, header_size = path.stat().st_size, int.from_bytes(path.read_bytes()[:8], "little")
    os.truncate(path, 8 + header_size)
    os.truncate(path, size)


def reference_model(folder, dtype="float32"):
    """transformers' own model, with the attention that implements every feature."""
    import torch
    from transformers import AutoConfig

    auto_class = _auto_class(AutoConfig.from_pretrained(folder))
    return auto_class.from_pretrained(folder, dtype=getattr(torch, dtype), attn_implementation="eager").eval()


def greedy(model, prompt_ids, num_tokens, **options):
    """What `generate` gives for one prompt, going on past any end-of-text token."""
    import torch

    ids = torch.tensor([prompt_ids])
    model.generation_config.eos_token_id = model.generation_config.forced_eos_token_id = None
    output = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=num_tokens, do_sample=False, **options
    )
    return output[0, 1 if model.config.is_encoder_decoder else len(prompt_ids) :].tolist()


def _auto_class(config):
    from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

    return AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
