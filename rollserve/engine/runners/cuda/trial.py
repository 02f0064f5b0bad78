"""Compares the kernels with torch's attention at start-up, on this device and for each of this model's layers."""

import torch
from torch import Tensor

from rollserve.engine.runners.cuda.attention import KernelBatch
from rollserve.engine.runners.cuda.step import Step
from rollserve.engine.runners.hooked import HookedModel
from rollserve.engine.runners.paged_attention import Batch, PagedBatch, PagedCache, Variant
from rollserve.engine.sequence import Chunk, Sequence

# A model's own window and cap would have no effect on so short a trial. The compiled code is the same for any value.
_WINDOW = 67
_SOFTCAP = 2.0


class DisagreementError(Exception):
    """A fast path's result differs from the plain path's."""


def check_kernels(model: HookedModel, num_processors: int) -> None:
    """Raises if the results differ. This also compiles every kernel that serving needs."""
    long = Sequence(0, [0] * 75, 75, 74, block_table=[5, 0, 3, 6, 1])
    short = Sequence(1, [0] * 21, 21, 20, block_table=[4, 2])
    caches = PagedCache(7), PagedCache(7)
    for chunks in ([Chunk(short, 0, 1, 0), Chunk(long, 0, 74, 0)], [Chunk(short, 1, 21, 1), Chunk(long, 74, 75, 1)]):
        step = Step.pack(chunks).on(model.device)
        both = _Comparison(KernelBatch(caches[0], step, num_processors), PagedBatch(caches[1], chunks, model.device))
        model(both, step.token_ids, torch.zeros_like(step.positions), step.logit_rows)


class _Comparison(Batch):
    """Takes only shapes and types from the model. The values are random, so one tolerance fits every model."""

    def __init__(self, tested: Batch, reference: Batch) -> None:
        super().__init__()
        self._batches = tested, reference

    def attend(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, variant: Variant) -> Tensor:
        generator = torch.Generator(queries.device).manual_seed(layer + len(queries))
        queries, keys, values = (torch.empty_like(t).normal_(generator=generator) for t in (queries, keys, values))
        window, softcap = variant.window and _WINDOW, variant.softcap and _SOFTCAP
        variant = Variant(queries.shape[-1] ** -0.5, window, softcap, variant.sinks)
        actual, expected = (batch.attend(layer, queries, keys, values, variant) for batch in self._batches)
        errors = (actual.float() - expected.float()).flatten(1).norm(dim=1) / expected.float().flatten(1).norm(dim=1)
        if not (error := errors.max().item()) <= max(4 * torch.finfo(queries.dtype).eps, 2e-3):
            raise DisagreementError(f"layer {layer} differs from torch's attention by {error:.1%}")
        return expected
