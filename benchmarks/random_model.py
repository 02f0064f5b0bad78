"""Models with random weights and the shape of a real one, so that a benchmark downloads no weights.

usage: python -m benchmarks.random_model SHAPE FOLDER

The folder can be served. Its tokenizer is SmolLM2's, with made-up words that fill the rest of the vocabulary.
"""

import argparse
import json
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, PreTrainedModel

from benchmarks.workloads import DEFAULT_MODEL

_FIELDS = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
SHAPES = {
    "llama-8b": dict(zip(_FIELDS, (128_256, 4096, 14_336, 32, 32), strict=True), num_key_value_heads=8),
    "llama-1b": dict(zip(_FIELDS, (128_256, 2048, 8192, 16, 32), strict=True), num_key_value_heads=8),
    "smollm-135m": dict(zip(_FIELDS, (49_152, 576, 1536, 30, 9), strict=True), num_key_value_heads=3),
    "tiny": dict(zip(_FIELDS, (512, 64, 128, 2, 4), strict=True), num_key_value_heads=2),
}


def random_model(shape: str, dtype: torch.dtype) -> PreTrainedModel:
    config = LlamaConfig(**SHAPES[shape], max_position_embeddings=131_072, eos_token_id=None)
    return AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def save_tokenizer(folder: Path, vocab_size: int) -> None:
    AutoTokenizer.from_pretrained(DEFAULT_MODEL).save_pretrained(folder)
    description = json.loads((folder / "tokenizer.json").read_bytes())
    vocab = description["model"]["vocab"]
    vocab |= {f"Ġword{index}": index for index in range(len(vocab), vocab_size)}
    (folder / "tokenizer.json").write_text(json.dumps(description))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=[shape for shape in SHAPES if shape != "tiny"])
    parser.add_argument("folder", type=Path)
    options = parser.parse_args()
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = random_model(options.shape, torch.bfloat16)
    model.save_pretrained(options.folder)
    save_tokenizer(options.folder, model.config.vocab_size)


if __name__ == "__main__":
    main()
