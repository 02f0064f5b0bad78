"""Gives one of transformers' text models the vectors and the positions of images and sounds."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rollserve.engine.media import StepMedia


@contextmanager
def with_media(model: Any, media: StepMedia | None) -> Iterator[None]:
    def embed(module: Any, arguments: Any, output: Tensor) -> None:
        assert media
        output[0, torch.from_numpy(media.rows).long()] = torch.from_numpy(media.vectors[:, 0]).to(output)

    def add(layer: int, module: Any, arguments: Any) -> None:
        assert media
        hidden = arguments[0]
        hidden[0, torch.from_numpy(media.rows).long()] += torch.from_numpy(media.vectors[:, layer]).to(hidden)

    def rotate(module: Any, arguments: Any, output: tuple[Tensor, Tensor]) -> tuple[Tensor, ...]:
        assert media
        angles = torch.from_numpy(media.rotary_positions).to(module.inv_freq.device) * module.inv_freq.float()
        angles = torch.cat([angles, angles], dim=1)[None]
        return tuple((each * module.attention_scaling).to(output[0]) for each in (angles.cos(), angles.sin()))

    with ExitStack() as hooks:
        if media:
            hooks.enter_context(model.get_input_embeddings().register_forward_hook(embed))
            for layer in range(1, media.vectors.shape[1]):
                hooks.enter_context(model.model.layers[layer].register_forward_pre_hook(partial(add, layer)))
        if media and media.rotary_positions is not None:
            hooks.enter_context(model.model.rotary_emb.register_forward_hook(rotate))
        yield
