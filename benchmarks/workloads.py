"""The four workloads that speed is judged on.

Prompts are shuffled English words of one token each, new for every seed, so that only `prefix` can be served from a
cache. Decoding is greedy and ignores end-of-text.
"""

import random
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import hf_hub_download, snapshot_download
from tokenizers import Tokenizer

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

Request = tuple[str, int]  # a prompt, and how many tokens to generate
WARM_UP: Request = ("Warm up", 8)


@dataclass(frozen=True)
class Workload:
    clients: int
    requests: int
    shared_tokens: int
    prompt_tokens: tuple[int, int]
    new_tokens: tuple[int, int]


WORKLOADS = {
    "single": Workload(1, 3, 0, (64, 64), (128, 128)),
    "batch": Workload(16, 32, 0, (32, 160), (32, 128)),
    "prefix": Workload(8, 16, 768, (16, 48), (32, 64)),
    "long": Workload(2, 2, 0, (1536, 1536), (64, 64)),
}


def make_requests(name: str, seed: int) -> list[Request]:
    """Lengths are the same for every seed."""
    vocab = Tokenizer.from_file(hf_hub_download(DEFAULT_MODEL, "tokenizer.json")).get_vocab()
    common = (token[1:] for token, rank in vocab.items() if rank < 8000 and token[0] == "Ġ")
    words = sorted(f" {word}" for word in common if word.isascii() and word.isalpha())
    load, text, sizes = WORKLOADS[name], random.Random(f"{name}{seed}"), random.Random(name)
    shared = "".join(text.choices(words, k=load.shared_tokens))
    return [
        (shared + "".join(text.choices(words, k=sizes.randint(*load.prompt_tokens))), sizes.randint(*load.new_tokens))
        for _ in range(load.requests)
    ]


def checkpoint(model: str) -> Path:
    """The folder of a model that is given as a folder or a Hub id."""
    if Path(model).is_dir():
        return Path(model)
    return Path(snapshot_download(model, allow_patterns=["*.json", "*.txt", "*.safetensors"], ignore_patterns=["*/*"]))
