"""Computes hidden states or logits from token ids. Nothing here tokenizes or pools."""

import inspect
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch

from rollserve.errors import StartupError

# Tensors, by sentence-transformers' names for them.
Features = dict[str, torch.Tensor]
TOKEN_STATES = "token_embeddings"  # [text, token, size]
LAYER_STATES = "all_layer_embeddings"  # [layer, text, token, size]
VECTORS = "sentence_embedding"  # [text, size]
SCORES = "scores"  # [text, label]


class Batch(NamedTuple):
    """Each tensor is [text, token], and is padded on the right. A text so keeps the positions that it has alone."""

    input_ids: torch.Tensor
    attention_mask: torch.Tensor
    token_type_ids: torch.Tensor


class Network(Protocol):
    pad_id: int | None  # None if padding would change a text's result

    def __call__(self, batch: Batch) -> Features: ...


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


class TorchNetwork:
    def __init__(self, model: Any, tokenizer: Any, output: str) -> None:
        self.model, self._output = model, output
        self.pad_id = safe_pad_id(model.config.get_text_config().to_dict(), tokenizer, output)
        taken = {"input_ids", "attention_mask", *inspect.signature(model.forward).parameters}
        self._inputs = [name for name in Batch._fields if name in taken and name in tokenizer.model_input_names]

    def __call__(self, batch: Batch) -> Features:
        outputs = self.model(**{name: getattr(batch, name).to(self.model.device) for name in self._inputs})
        features = {self._output: outputs[0].float()}
        if layers := getattr(outputs, "hidden_states", None):
            features[LAYER_STATES] = torch.stack(layers).float()
        return features


class StaticNetwork:
    """A text's vector is the mean of one row of a table for each of its tokens."""

    pad_id: int | None = 0

    def __init__(self, weights: dict[str, torch.Tensor]) -> None:
        table = weights.get("embedding.weight", weights.get("embeddings"))
        if table is None:
            raise StartupError(
                "The weights of the StaticEmbedding module have no table of embeddings. Copy them again."
            )
        # model2vec may let tokens share a row, and scale it for each.
        table = table[weights["mapping"].long()] if "mapping" in weights else table
        self._table = table.float() * weights.get("weights", torch.ones(1)).float()[:, None]

    def __call__(self, batch: Batch) -> Features:
        shares = batch.attention_mask / batch.attention_mask.sum(1, keepdim=True).clamp(min=1)
        bag = torch.nn.functional.embedding_bag
        return {VECTORS: bag(batch.input_ids, self._table, mode="sum", per_sample_weights=shares)}


class OnnxNetwork:
    def __init__(self, session: Any, file: Path, pad_id: int | None, output: str) -> None:
        self._session, self._output = session, output
        self._types = {each.name: torch.int32 if "int32" in each.type else torch.int64 for each in session.get_inputs()}
        if unknown := self._types.keys() - {*Batch._fields, "position_ids"}:
            raise StartupError(
                f"{file} takes the input {min(unknown)}, which a tokenizer does not give. Export the model as an "
                "encoder, or set translatorFactory=ai.djl.translate.NoopServingTranslatorFactory and send tensors."
            )
        self.pad_id = pad_id if "attention_mask" in self._types else None
        self._names = [each.name for each in session.get_outputs()]

    def __call__(self, batch: Batch) -> Features:
        positions = torch.arange(batch.input_ids.shape[1]).expand_as(batch.input_ids)
        inputs = batch._asdict() | {"position_ids": positions}
        arrays = self._session.run(None, {name: inputs[name].to(kind).numpy() for name, kind in self._types.items()})
        outputs = {name: torch.from_numpy(array).float() for name, array in zip(self._names, arrays, strict=True)}
        first = outputs.get("logits" if self._output == SCORES else "last_hidden_state", outputs[self._names[0]])
        if self._output == SCORES:
            return {SCORES: first} if first.dim() == 2 else {}
        # Some exports have their pooling inside the graph.
        pooled = {VECTORS: outputs[VECTORS]} if VECTORS in outputs else {}
        return {TOKEN_STATES if first.dim() == 3 else VECTORS: first} | pooled
