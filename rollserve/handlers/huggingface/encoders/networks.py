"""Computes hidden states or logits from token ids. Nothing here tokenizes or pools."""

import inspect
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rollserve.engine.runners.native.encoder import NativeEncoder, Tokens
from rollserve.errors import StartupError
from rollserve.handlers.huggingface.encoders.layers import (
    LAYER_STATES,
    SCORES,
    TOKEN_STATES,
    VECTORS,
    Features,
    Weights,
)

_PLACEHOLDER = Tokens([0], [0])  # An empty text is computed as this, and its state is dropped.


class Network:
    model: Any = None  # for a script that reaches inside

    def check(self, text: Tokens) -> None:
        """Refuses a text before it joins others in a step."""

    def __call__(self, texts: Sequence[Tokens]) -> list[Features]:
        raise NotImplementedError


class NativeNetwork(Network):
    def __init__(self, model: NativeEncoder, tokenizer: Any, output: str) -> None:
        self.model, self._output = model, output
        self._takes_types = "token_type_ids" in tokenizer.model_input_names

    def check(self, text: Tokens) -> None:
        self.model.check(self._as_read(text))

    def __call__(self, texts: Sequence[Tokens]) -> list[Features]:
        outputs = self.model(list(map(self._as_read, texts)))
        return [{self._output: each if text.ids else each[:0]} for text, each in zip(texts, outputs, strict=True)]

    def _as_read(self, text: Tokens) -> Tokens:
        if not text.ids:
            return _PLACEHOLDER
        return text if self._takes_types else Tokens(text.ids, [0] * len(text.ids))


class StaticNetwork(Network):
    """A text's vector is the mean of one row of a table for each of its tokens."""

    def __init__(self, weights: Weights) -> None:
        table = weights.get("embedding.weight", weights.get("embeddings"))
        if table is None:
            raise StartupError(
                "The weights of the StaticEmbedding module have no table of embeddings. Copy them again."
            )
        # model2vec may let tokens share a row, and scale it for each.
        table = table[weights["mapping"].astype(np.intp)] if "mapping" in weights else table
        self._table = table * weights["weights"][:, None] if "weights" in weights else table

    def __call__(self, texts: Sequence[Tokens]) -> list[Features]:
        return [{VECTORS: self._table[text.ids].sum(0) / max(len(text.ids), 1)} for text in texts]


class Batch(NamedTuple):
    """Each array is [text, token], and is padded on the right. A text so keeps the positions that it has alone."""

    input_ids: NDArray[np.int64]
    attention_mask: NDArray[np.int64]
    token_type_ids: NDArray[np.int64]


class _PaddedNetwork(Network):
    pad_id: int | None  # None if padding would change a text's result

    def __call__(self, texts: Sequence[Tokens]) -> list[Features]:
        if self.pad_id is None and len(texts) > 1:
            return [features for text in texts for features in self([text])]
        lengths = [len(text.ids) for text in texts]
        batch = Batch(*np.zeros((3, len(texts), max(1, *lengths)), np.int64))
        batch.input_ids[:] = self.pad_id or 0
        for row, text in enumerate(texts):
            own = row, slice(len(text.ids))
            batch.input_ids[own], batch.attention_mask[own], batch.token_type_ids[own] = text.ids, 1, text.type_ids
        outputs = self._compute(batch).items()
        return [
            {
                name: each[row, ..., :length, :] if name in (TOKEN_STATES, LAYER_STATES) else each[row]
                for name, each in outputs
            }
            for row, length in enumerate(lengths)
        ]

    def _compute(self, batch: Batch) -> Features:
        """Each feature has the texts as its first axis."""
        raise NotImplementedError


def safe_pad_id(config: dict[str, Any], tokenizer: Any, output: str) -> int | None:
    """A classifier's head finds the end of a text by the config's pad id, or else reads the last position.

    An encoder-decoder's head needs the same number of end tokens in each text.
    """
    if "attention_mask" not in tokenizer.model_input_names or (output == SCORES and config.get("is_encoder_decoder")):
        return None
    pad_id = config.get("pad_token_id")
    if isinstance(pad_id, int) and 0 <= pad_id < config.get("vocab_size", len(tokenizer)):
        return None if output == SCORES and tokenizer.padding_side == "left" else pad_id
    return None if output == SCORES else 0


class TorchNetwork(_PaddedNetwork):
    def __init__(self, model: Any, tokenizer: Any, output: str) -> None:
        self.model, self._output = model, output
        self.pad_id = safe_pad_id(model.config.get_text_config().to_dict(), tokenizer, output)
        taken = {"input_ids", "attention_mask", *inspect.signature(model.forward).parameters}
        self._inputs = [name for name in Batch._fields if name in taken and name in tokenizer.model_input_names]

    def _compute(self, batch: Batch) -> Features:
        import torch

        with torch.inference_mode():
            inputs = {name: torch.from_numpy(getattr(batch, name)).to(self.model.device) for name in self._inputs}
            outputs = self.model(**inputs)
            features = {self._output: outputs[0].float()}
            if layers := getattr(outputs, "hidden_states", None):
                features[LAYER_STATES] = torch.stack(layers, dim=1).float()
        return features


class OnnxNetwork(_PaddedNetwork):
    def __init__(self, session: Any, file: Path, pad_id: int | None, output: str) -> None:
        self._session, self._output = session, output
        self._types = {each.name: np.int32 if "int32" in each.type else np.int64 for each in session.get_inputs()}
        if unknown := self._types.keys() - {*Batch._fields, "position_ids"}:
            raise StartupError(
                f"{file} takes the input {min(unknown)}, which a tokenizer does not give. Export the model as an "
                "encoder, or set translatorFactory=ai.djl.translate.NoopServingTranslatorFactory and send tensors."
            )
        self.pad_id = pad_id if "attention_mask" in self._types else None
        self._names = [each.name for each in session.get_outputs()]

    def _compute(self, batch: Batch) -> Features:
        positions = np.indices(batch.input_ids.shape)[1]
        inputs = batch._asdict() | {"position_ids": positions}
        arrays = self._session.run(None, {name: inputs[name].astype(kind) for name, kind in self._types.items()})
        outputs = {name: array.astype(np.float32) for name, array in zip(self._names, arrays, strict=True)}
        first = outputs.get("logits" if self._output == SCORES else "last_hidden_state", outputs[self._names[0]])
        if self._output == SCORES:
            return {SCORES: first} if first.ndim == 2 else {}
        # Some exports have their pooling inside the graph.
        pooled = {VECTORS: outputs[VECTORS]} if VECTORS in outputs else {}
        return {TOKEN_STATES if first.ndim == 3 else VECTORS: first} | pooled
