"""The texts on which embedding is measured. Each word is one token."""

import functools
import random
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


class Workload(NamedTuple):
    clients: int
    requests: int
    texts: int  # in a request
    words: tuple[int, int]  # the fewest and the most in a text


WORKLOADS = {
    "query": Workload(1, 400, 1, (6, 24)),
    "queries": Workload(16, 1600, 1, (6, 24)),
    "passages": Workload(2, 12, 32, (64, 240)),
}


@functools.cache
def folder() -> Path:
    return Path(snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"], ignore_patterns=["onnx/*"]))


def load_tokenizer() -> Tokenizer:
    tokenizer = Tokenizer.from_file(str(folder() / "tokenizer.json"))
    tokenizer.no_truncation()
    return tokenizer


def make_requests(name: str, seed: int) -> list[list[str]]:
    """The seed changes the words, and not the lengths."""
    vocabulary, workload = load_tokenizer().get_vocab().items(), WORKLOADS[name]
    words = sorted(word for word, index in vocabulary if 2000 < index < 8000 and word.isascii() and word.isalpha())
    lengths, choices = random.Random(name), random.Random(seed)
    return [
        [" ".join(choices.choices(words, k=lengths.randint(*workload.words))) for _ in range(workload.texts)]
        for _ in range(workload.requests)
    ]
