"""Embeddings, pooled as the model's authors meant, and reranking."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from rollserve.errors import InvalidRequestError, StartupError

_BATCH = 32

Pool = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]  # [text, token, size] and a mask [text, token, 1]


def _weighted_mean(states: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    return (states * weights).sum(1) / weights.sum(1)


# By sentence-transformers' name for the mode and for its older flag, in the order that it joins several.
_POOLS: dict[tuple[str, str], Pool] = {
    ("cls", "cls_token"): lambda states, mask: states[range(len(states)), mask[..., 0].argmax(1)],
    ("max", "max_tokens"): lambda states, mask: states.masked_fill(mask == 0, -torch.inf).amax(1),
    ("mean", "mean_tokens"): _weighted_mean,
    ("mean_sqrt_len_tokens", "mean_sqrt_len_tokens"): lambda states, mask: (states * mask).sum(1) / mask.sum(1).sqrt(),
    ("weightedmean", "weightedmean_tokens"): lambda states, mask: _weighted_mean(states, mask.cumsum(1) * mask),
    ("lasttoken", "lasttoken"): lambda states, mask: states[range(len(states)), mask[..., 0].cumsum(1).argmax(1)],
}


class _Encoder:
    def __init__(self, folder: Path, model: Any, tokenizer: Any) -> None:
        self.model, self.tokenizer = model, tokenizer
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        positions = getattr(model.config, "max_position_embeddings", None) or 2**20
        stated = _read(folder / "sentence_bert_config.json", {}).get("max_seq_length")
        self._max_length = stated or min(tokenizer.model_max_length, positions)

    def _map(self, rows: list[tuple[str, ...]], compute: Callable[[Any], torch.Tensor]) -> torch.Tensor:
        """Batches texts of similar length, which spares most of the padding. Longer ones than fit are cut."""
        order = sorted(range(len(rows)), key=lambda index: sum(map(len, rows[index])))
        results = []
        for first in range(0, len(rows), _BATCH):
            columns = map(list, zip(*(rows[index] for index in order[first : first + _BATCH]), strict=True))
            encoded = self.tokenizer(
                *columns, padding=True, truncation=True, max_length=self._max_length, return_tensors="pt"
            )
            with torch.inference_mode():
                results.append(compute(encoded.to(self.model.device)).float().cpu())
        return torch.cat(results)[torch.tensor(order).argsort()]


class Embedder(_Encoder):
    """Follows the checkpoint's modules.json. Without one, it takes the mean of the tokens."""

    def __init__(self, folder: Path, model: Any, tokenizer: Any, *, normalize: bool) -> None:
        super().__init__(folder, model.get_encoder() if model.config.is_encoder_decoder else model, tokenizer)
        self._normalize = normalize
        self._pools: list[Pool] = [_weighted_mean]
        self._head = torch.nn.Sequential()
        for module in _read(folder / "modules.json", []):
            kind, place = module["type"].rpartition(".")[2], folder / module["path"]
            if kind == "Pooling":
                self._pools = _pools(place / "config.json")
            elif kind == "Dense":
                self._head.extend(_dense(place).to(model.device))
            elif kind not in ("Transformer", "Normalize"):
                raise StartupError(
                    f"{folder}/modules.json has a {kind} module, which rollserve lacks. Use a custom handler."
                )

    def __call__(self, inputs: str | list[str], *, normalize: bool | None = None) -> list[list[float]]:
        texts = [inputs] if isinstance(inputs, str) else inputs
        if not all(isinstance(text, str) for text in texts):
            raise InvalidRequestError("inputs must be a string or a list of strings.")
        vectors = self._map([(text,) for text in texts], self._embed)
        is_normalized = self._normalize if normalize is None else normalize
        return (torch.nn.functional.normalize(vectors) if is_normalized else vectors).tolist()

    def as_text(self, item: str | list[int]) -> str:
        if isinstance(item, str):
            return item
        if max(item) >= len(self.tokenizer):
            raise InvalidRequestError(f"input has token id {max(item)}, which this model lacks. Send text.")
        return str(self.tokenizer.decode(item, skip_special_tokens=True))

    def count_tokens(self, texts: list[str]) -> int:
        return sum(map(len, self.tokenizer(texts, truncation=True, max_length=self._max_length)["input_ids"]))

    def _embed(self, encoded: Any) -> torch.Tensor:
        states, mask = self.model(**encoded)[0].float(), encoded["attention_mask"][..., None].float()
        vectors: torch.Tensor = self._head(torch.cat([pool(states, mask) for pool in self._pools], dim=1))
        return vectors


class Reranker(_Encoder):
    def __call__(self, inputs: Any, *, sigmoid: bool = True) -> list[list[float]]:
        scores = self._map(
            list(map(_pair, inputs if isinstance(inputs, list) else [inputs])), lambda e: self.model(**e).logits
        )
        return (scores.sigmoid() if sigmoid else scores).tolist()


def _pair(item: Any) -> tuple[str, ...]:
    if isinstance(item, dict):
        item = [item.get("text", item.get("key")), item.get("text_pair", item.get("value"))]
    if not (isinstance(item, list) and len(item) == 2 and all(isinstance(text, str) for text in item)):
        raise InvalidRequestError(
            'Send {"query": "q", "texts": ["a", "b"]}, or pairs like {"text": "q", "text_pair": "a"}.'
        )
    return tuple(item)


def _pools(path: Path) -> list[Pool]:
    config = _read(path, {})
    named = config.get("pooling_mode") or []
    modes = [named] if isinstance(named, str) else named
    pools = [pool for (mode, flag), pool in _POOLS.items() if mode in modes or config.get(f"pooling_mode_{flag}")]
    if not pools:
        raise StartupError(f"{path} is missing, or names no pooling mode that rollserve knows. Copy it with the model.")
    return pools


def _dense(folder: Path) -> torch.nn.Sequential:
    config, file = _read(folder / "config.json", {}), folder / "model.safetensors"
    weights = load_file(file) if file.exists() else torch.load(folder / "pytorch_model.bin", weights_only=True)
    linear = torch.nn.Linear(config["in_features"], config["out_features"], bias=config.get("bias", True))
    linear.load_state_dict({name.removeprefix("linear."): tensor for name, tensor in weights.items()})
    return torch.nn.Sequential(linear, getattr(torch.nn, config["activation_function"].rpartition(".")[2])())


def _read(path: Path, default: Any) -> Any:
    return json.loads(path.read_bytes()) if path.is_file() else default
