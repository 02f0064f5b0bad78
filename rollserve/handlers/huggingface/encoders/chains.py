"""Runs texts through a tokenizer, a network and its layers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from rollserve.engine.runners.native.encoder import Tokens
from rollserve.engine.weights.tensor import Floats
from rollserve.errors import InvalidRequestError
from rollserve.handlers.huggingface.encoders.layers import SCORES, Layer, Pooling, on_host
from rollserve.handlers.huggingface.encoders.networks import Network
from rollserve.handlers.huggingface.encoders.tokens import Reading, Row, Tokenizer
from rollserve.handlers.steps import Steps, Work


class Result(NamedTuple):
    """Of one row."""

    values: Floats
    num_tokens: int


class Computer(Protocol):
    """A whole model, up to the normalization of its vectors or the activation of its scores."""

    # For a script that reaches inside, these are transformers' own objects. Either may be None.
    model: Any
    tokenizer: Any
    max_length: int | None
    pooling: str | None  # as TEI names it

    def compute(self, rows: list[Row], reading: Reading) -> Steps[list[Result]]: ...

    def decode(self, ids: list[int], reading: Reading) -> str: ...


@dataclass(frozen=True)
class Chain:
    tokenizer: Tokenizer
    network: Network
    layers: Sequence[Layer]
    output: str  # the feature that is the result
    has_token_types: bool = True

    def compute(self, rows: list[Row], reading: Reading) -> Steps[list[Result]]:
        texts, prompt_length = self.tokenizer.encode(rows, reading), self.tokenizer.prompt_length(reading)
        if self.output == SCORES and not all(text.ids for text in texts):
            raise InvalidRequestError("An input is empty, so this model has no token to score. Leave it out.")
        if not self.has_token_types:
            texts = [Tokens(text.ids, [0] * len(text.ids)) for text in texts]
        for text in texts:
            self.network.check(text)
        outputs = yield Work(self.network, texts)
        for features in outputs:
            for layer in self.layers:
                features |= layer(features, prompt_length)
        return [Result(on_host(each[self.output]), len(text.ids)) for each, text in zip(outputs, texts, strict=True)]


class Chains:
    """One chain for each task of a Router, or a single one, under None, for every task."""

    def __init__(self, chains: dict[str | None, Chain]) -> None:
        self._chains = chains
        first = next(iter(chains.values()))
        self.model, self.tokenizer = first.network.model, first.tokenizer.library
        self.max_length: int | None = first.tokenizer.max_length
        modes = (mode for layer in first.layers if isinstance(layer, Pooling) for mode in layer.modes)
        self.pooling = next((mode.replace("lasttoken", "last_token") for mode in modes), None)

    def compute(self, rows: list[Row], reading: Reading) -> Steps[list[Result]]:
        return self._chain(reading).compute(rows, reading)

    def decode(self, ids: list[int], reading: Reading) -> str:
        return self._chain(reading).tokenizer.decode(ids)

    def _chain(self, reading: Reading) -> Chain:
        tasks = [task for task in self._chains if task]
        if chain := self._chains.get(reading.task if tasks else None):
            return chain
        raise InvalidRequestError(f"This model has a route for each task. Send task as one of: {', '.join(tasks)}.")
