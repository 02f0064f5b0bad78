"""Describes the layers of one of transformers' models, which may have no weights yet."""

from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from rollserve.engine.adapters.layers import BaseLayers, Kind, Layer


def layers_of(model: Any) -> BaseLayers:
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    names = {module: name for name, module in model.named_modules()}
    layers = {name: layer for module, name in names.items() if (layer := _layer(module, embedding))}
    is_tied = head is not None and getattr(head, "weight", None) is embedding.weight
    return BaseLayers(layers, names[embedding], names.get(head, ""), is_tied, model.base_model_prefix)


def _layer(module: Any, embedding: Any) -> Layer | None:
    weight, has_bias = getattr(module, "weight", None), isinstance(getattr(module, "bias", None), torch.Tensor)
    if hasattr(module, "in_features") and hasattr(module, "out_features"):  # Its weight may be packed.
        return Layer(Kind.LINEAR, (module.out_features, module.in_features), has_bias)
    if not isinstance(weight, torch.Tensor):
        return None
    if isinstance(module, Conv1D):
        return Layer(Kind.LINEAR, tuple(weight.shape), has_bias, is_transposed=True)
    if module is embedding or type(module) is torch.nn.Embedding:
        return Layer(Kind.EMBEDDING, tuple(weight.shape), is_transposed=True)
    return Layer(Kind.OTHER, tuple(weight.shape), has_bias)
