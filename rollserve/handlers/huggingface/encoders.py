"""Embeddings, pooled as the model's authors meant, and reranking."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import torch
from safetensors.torch import load_file

from rollserve import limits
from rollserve.errors import InvalidRequestError, StartupError
from rollserve.handlers.checkpoint.files import read_json
from rollserve.handlers.huggingface.costs import check_reply_numbers

_BATCH = 32
_BATCH_CHARACTERS = 1 << 17
_DENSE_FILES = ("model.safetensors", "pytorch_model.bin")

Pool = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]  # [text, token, size] and a mask [text, token, 1]


def _weighted_mean(states: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    return (states * weights).sum(1) / weights.sum(1)


# A key is sentence-transformers' mode and its older flag. That library concatenates pools in this order.
_POOLS: dict[tuple[str, str], Pool] = {
    ("cls", "cls_token"): lambda states, mask: states[range(len(states)), mask[..., 0].argmax(1)],
    ("max", "max_tokens"): lambda states, mask: states.masked_fill(mask == 0, -torch.inf).amax(1),
    ("mean", "mean_tokens"): _weighted_mean,
    ("mean_sqrt_len_tokens", "mean_sqrt_len_tokens"): lambda states, mask: (states * mask).sum(1) / mask.sum(1).sqrt(),
    ("weightedmean", "weightedmean_tokens"): lambda states, mask: _weighted_mean(states, mask.cumsum(1) * mask),
    ("lasttoken", "lasttoken"): lambda states, mask: states[range(len(states)), mask[..., 0].cumsum(1).argmax(1)],
}


class _Module(msgspec.Struct):
    type: str
    path: str


class Modules(NamedTuple):
    """The layers that sentence-transformers applies to a model's hidden states."""

    pools: list[Pool]
    dense_folders: list[Path]


def read_modules(folder: Path) -> Modules:
    """Follows the checkpoint's modules.json. Without one, an embedding is the mean of the tokens."""
    pools, dense_folders = list[Pool]([_weighted_mean]), []
    for module in read_json(folder / "modules.json", list[_Module]):
        kind, place = module.type.rpartition(".")[2], folder / module.path
        if kind == "Pooling":
            pools = _pools(place / "config.json")
        elif kind == "Dense":
            if not (read_json(place / "config.json", dict) and any((place / name).exists() for name in _DENSE_FILES)):
                raise StartupError(f"{place} lacks the config.json or the weights of a Dense module. Copy them too.")
            dense_folders.append(place)
        elif kind not in ("Transformer", "Normalize"):
            raise StartupError(
                f"{folder}/modules.json has a {kind} module, which rollserve lacks. Use a custom handler."
            )
    return Modules(pools, dense_folders)


def stated_length(folder: Path) -> int | None:
    return read_json(folder / "sentence_bert_config.json", dict).get("max_seq_length")


class _Encoder:
    def __init__(self, model: Any, tokenizer: Any, max_length: int | None) -> None:
        self.model, self.tokenizer = model, tokenizer
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        positions = getattr(model.config, "max_position_embeddings", None) or 2**20
        self._max_length = max_length or min(tokenizer.model_max_length, positions)

    def _map(self, rows: list[tuple[str, ...]], compute: Callable[[Any], torch.Tensor]) -> torch.Tensor:
        """Overlong texts are truncated."""
        order, results = list[int](), []
        for batch in _batches([sum(map(len, row)) for row in rows]):
            order += batch
            columns = map(list, zip(*(rows[index] for index in batch), strict=True))
            encoded = self.tokenizer(
                *columns, padding=True, truncation=True, max_length=self._max_length, return_tensors="pt"
            )
            with torch.inference_mode():
                results.append(compute(encoded.to(self.model.device)).float().cpu())
            check_reply_numbers(len(rows) * results[-1].shape[1])
        return torch.cat(results)[torch.tensor(order).argsort()]


class Embedder(_Encoder):
    def __init__(
        self, model: Any, tokenizer: Any, max_length: int | None, modules: Modules, *, normalize: bool
    ) -> None:
        super().__init__(model.get_encoder() if model.config.is_encoder_decoder else model, tokenizer, max_length)
        self._normalize = normalize
        self._pools = modules.pools
        self._head = torch.nn.Sequential(*map(_dense, modules.dense_folders)).to(model.device)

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
        if len(item) > limits.MAX_INPUT_LENGTH:
            raise InvalidRequestError(
                f"An input has more tokens than the limit of {limits.MAX_INPUT_LENGTH}. Split it."
            )
        if max(item) >= len(self.tokenizer):
            raise InvalidRequestError(f"input has token id {max(item)}, which this model lacks. Send text.")
        return str(self.tokenizer.decode(item, skip_special_tokens=True))

    def count_tokens(self, texts: list[str]) -> int:
        batches = ([texts[index] for index in batch] for batch in _batches(list(map(len, texts))))
        encoded = (self.tokenizer(batch, truncation=True, max_length=self._max_length) for batch in batches)
        return sum(len(ids) for batch in encoded for ids in batch["input_ids"])

    def _embed(self, encoded: Any) -> torch.Tensor:
        states, mask = self.model(**encoded)[0].float(), encoded["attention_mask"][..., None].float()
        vectors: torch.Tensor = self._head(torch.cat([pool(states, mask) for pool in self._pools], dim=1))
        return vectors


class Reranker(_Encoder):
    def __call__(self, inputs: Any, *, sigmoid: bool = True) -> list[list[float]]:
        pairs = list(map(_pair, inputs if isinstance(inputs, list) else [inputs]))
        scores = self._map(pairs, lambda encoded: self.model(**encoded).logits)
        return (scores.sigmoid() if sigmoid else scores).tolist()


def _batches(lengths: list[int]) -> Iterator[list[int]]:
    """Groups the indices of texts of similar length, which avoids most padding. Long texts make a batch smaller."""
    batch: list[int] = []
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        if len(batch) == _BATCH or (batch and (len(batch) + 1) * lengths[index] > _BATCH_CHARACTERS):
            yield batch
            batch = []
        batch.append(index)
    yield batch


def _pair(item: Any) -> tuple[str, ...]:
    if isinstance(item, dict):
        item = [item.get("text", item.get("key")), item.get("text_pair", item.get("value"))]
    if not (isinstance(item, list) and len(item) == 2 and all(isinstance(text, str) for text in item)):
        raise InvalidRequestError(
            'Send {"query": "q", "texts": ["a", "b"]}, or pairs like {"text": "q", "text_pair": "a"}.'
        )
    return tuple(item)


def _pools(path: Path) -> list[Pool]:
    config = read_json(path, dict)
    named = config.get("pooling_mode") or []
    modes = [named] if isinstance(named, str) else named
    pools = [pool for (mode, flag), pool in _POOLS.items() if mode in modes or config.get(f"pooling_mode_{flag}")]
    if not pools:
        raise StartupError(f"{path} is missing, or names no pooling mode that rollserve knows. Copy it with the model.")
    return pools


def _dense(folder: Path) -> torch.nn.Sequential:
    config, (file, pickled) = read_json(folder / "config.json", dict), (folder / name for name in _DENSE_FILES)
    weights = load_file(file) if file.exists() else torch.load(pickled, weights_only=True)
    linear = torch.nn.Linear(config["in_features"], config["out_features"], bias=config.get("bias", True))
    linear.load_state_dict({name.removeprefix("linear."): tensor for name, tensor in weights.items()})
    return torch.nn.Sequential(linear, getattr(torch.nn, config["activation_function"].rpartition(".")[2])())
