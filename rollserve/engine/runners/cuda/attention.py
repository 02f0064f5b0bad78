"""Puts the attention kernels in transformers' attention hook."""

import torch
from torch import Tensor

from rollserve.engine.runners.cuda.step import Step
from rollserve.engine.runners.paged_attention import Batch, PagedCache, Variant


class KernelBatch(Batch):
    def __init__(self, cache: PagedCache, step: Step) -> None:
        super().__init__()
        self._cache = cache
        self._step = step

    def attend(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, variant: Variant) -> Tensor:
        from rollserve.engine.runners.cuda import kernels

        step = self._step = self._step.on(queries.device)  # Layers may be on different devices.
        self._cache.write(layer, step.slots, keys, values)
        output = queries.new_zeros(*queries.shape[:2], values.shape[2])
        with torch.cuda.device_of(queries):
            kernels.attend(output, queries.contiguous(), *self._cache.layers[layer], step, variant)
        return output
