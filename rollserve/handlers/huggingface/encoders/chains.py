"""Runs texts through a tokenizer, a network and its layers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch.nn.utils.rnn import pad_sequence

from rollserve.errors import InvalidRequestError
from rollserve.handlers.huggingface.encoders.layers import Layer, Pooling, Span
from rollserve.handlers.huggingface.encoders.networks import SCORES, Batch, Network
from rollserve.handlers.huggingface.encoders.tokens import Reading, Row, Tokenizer, Tokens


class Computer(Protocol):
    """A whole model, up to the normalization of its vectors or the activation of its scores."""

    # transformers' own objects, for a script that reaches inside. Either may be None.
    model: Any
    tokenizer: Any
    max_length: int | None
    pooling: str | None  # as TEI names it

    def compute(self, rows: list[Row], reading: Reading) -> torch.Tensor:
        """Returns [row, size], in float32."""

    def count_tokens(self, rows: list[Row], reading: Reading) -> int: ...

    def decode(self, ids: list[int], reading: Reading) -> str: ...


@dataclass(frozen=True)
class Chain:
    tokenizer: Tokenizer
    network: Network
    layers: Sequence[Layer]
    output: str  # the feature that is the result
    has_token_types: bool = True

    def compute(self, rows: list[Row], reading: Reading) -> torch.Tensor:
        texts, prompt_length = self.tokenizer.encode(rows, reading), self.tokenizer.prompt_length(reading)
        if self.output == SCORES and not all(text.ids for text in texts):
            raise InvalidRequestError("An input is empty, so this model has no token to score. Leave it out.")
        groups = [[text] for text in texts] if self.network.pad_id is None else [texts]
        return torch.cat([self._run(self._padded(group), prompt_length) for group in groups])

    def _run(self, batch: Batch, prompt_length: int) -> torch.Tensor:
        features = self.network(batch)
        for layer in self.layers:
            features |= layer(features, Span(batch.attention_mask, prompt_length))
        return features[self.output].cpu()

    def _padded(self, texts: list[Tokens]) -> Batch:
        def pad(rows: list[list[int]], value: int = 0) -> torch.Tensor:
            tensors = [torch.tensor(row or [value]) for row in rows]  # An empty text is one token of padding.
            return pad_sequence(tensors, batch_first=True, padding_value=value)

        types = pad([text.type_ids for text in texts])
        return Batch(
            pad([text.ids for text in texts], self.network.pad_id or 0),
            pad([[1] * len(text.ids) for text in texts]),
            types if self.has_token_types else torch.zeros_like(types),
        )


class Chains:
    """One chain for each task of a Router, or a single one, under None, for every task."""

    def __init__(self, chains: dict[str | None, Chain]) -> None:
        self._chains = chains
        first = next(iter(chains.values()))
        self.model, self.tokenizer = getattr(first.network, "model", None), first.tokenizer.library
        self.max_length: int | None = first.tokenizer.max_length
        modes = (mode for layer in first.layers if isinstance(layer, Pooling) for mode in layer.modes)
        self.pooling = next((mode.replace("lasttoken", "last_token") for mode in modes), None)

    def compute(self, rows: list[Row], reading: Reading) -> torch.Tensor:
        return self._chain(reading).compute(rows, reading)

    def count_tokens(self, rows: list[Row], reading: Reading) -> int:
        return sum(len(text.ids) for text in self._chain(reading).tokenizer.encode(rows, reading))

    def decode(self, ids: list[int], reading: Reading) -> str:
        return self._chain(reading).tokenizer.decode(ids)

    def _chain(self, reading: Reading) -> Chain:
        tasks = [task for task in self._chains if task]
        if chain := self._chains.get(reading.task if tasks else None):
            return chain
        raise InvalidRequestError(f"This model has a route for each task. Send task as one of: {', '.join(tasks)}.")
