"""Compares the kernels with plain code at start-up, on this device and with this model's shapes."""

import torch
from torch import Tensor

from rollserve.engine.adapters.layers import BaseLayers
from rollserve.engine.interface import LoadedAdapter
from rollserve.engine.runners.adapter_hooks import HookedAdapter, LayerUpdate
from rollserve.engine.runners.cuda.adapters import fuse
from rollserve.engine.runners.cuda.attention import KernelBatch
from rollserve.engine.runners.cuda.decoder import FusedDecoder
from rollserve.engine.runners.cuda.sampling import DeviceSampler
from rollserve.engine.runners.cuda.step import Layout, Step
from rollserve.engine.runners.hooked import HookedModel
from rollserve.engine.runners.paged_attention import Batch, PagedBatch, PagedCache, Variant
from rollserve.engine.sampler import Sampler
from rollserve.engine.sequence import Chunk, Sequence
from rollserve.sampling import Sampling

# A model's own window and cap would have no effect on so short a trial. The compiled code is the same for any value.
_WINDOW = 67
_SOFTCAP = 2.0
_RANK = 4
_NUM_ADAPTED = 7  # the linear layers of a block
_SAMPLINGS = (Sampling(max_new_tokens=1), Sampling(max_new_tokens=1, temperature=2.0, top_k=9, top_p=0.8))


class DisagreementError(Exception):
    """A fast path's result differs from the plain path's."""


def check_attention(model: HookedModel) -> None:
    """Raises if any layer's result differs from that of torch's attention."""
    long = Sequence(0, [0] * 131, 131, 130, block_table=[5, 0, 3, 6, 1, 10, 8, 7, 9])
    short = Sequence(1, [0] * 21, 21, 20, block_table=[4, 2])
    caches = PagedCache(11), PagedCache(11)
    for chunks in ([Chunk(short, 0, 1, 0), Chunk(long, 0, 130, 0)], [Chunk(short, 1, 21, 1), Chunk(long, 130, 131, 1)]):
        step = _step(chunks, model.device)
        both = _Comparison(KernelBatch(caches[0], step), PagedBatch(caches[1], chunks, model.device))
        model(both, step.token_ids, torch.zeros_like(step.positions), step.logit_rows)


def check_decoder(decoder: FusedDecoder, model: HookedModel, adapter: LoadedAdapter | None = None) -> None:
    """Raises if the logits differ from the model's own, in a step of many tokens or one of few."""
    token_ids = torch.randint(model.vocab_size, (21,), generator=torch.Generator().manual_seed(0)).tolist()
    sequence = Sequence(0, token_ids, 21, 20, block_table=[1, 0], adapter=adapter)
    caches = PagedCache(2), PagedCache(2)
    for chunks in ([Chunk(sequence, 0, 20, 20)], [Chunk(sequence, 20, 21, 1)]):
        step = _step(chunks, model.device)
        with model.adapted_for(chunks):
            expected = model.run(caches[1], chunks)
        if not model.agree(decoder(caches[0], step, step.token_ids), expected):
            raise DisagreementError("they do not give the model's own logits")


def check_adapters(decoder: FusedDecoder, model: HookedModel, base: BaseLayers) -> None:
    """Checks the decoder with a random adapter on the last layers, where rounding has no room to grow."""
    generator, updates = torch.Generator().manual_seed(0), {}
    for name in decoder.adaptable[-_NUM_ADAPTED:]:
        layer = base.layers[name]
        b, a = (torch.randn(_RANK, size, generator=generator).to(model.device, model.dtype) for size in layer.shape)
        updates[name] = LayerUpdate(layer=layer, a=a / a.shape[1] ** 0.5, b=b / _RANK)
    check_decoder(decoder, model, LoadedAdapter(0, fuse(HookedAdapter(updates), decoder.adaptable, model.device), 0))


def check_sampler(sampler: DeviceSampler, num_logits: int, device: torch.device) -> None:
    """Raises if a token differs from the host's."""
    logits = torch.randn(1, num_logits, generator=torch.Generator().manual_seed(0))
    for sampling in _SAMPLINGS:
        host = Sampler(sampling, ())
        draw = host.as_draw(position=0)
        assert draw
        if sampler.draw(logits.to(device), [draw])()[0].token != host.sample(logits[0].numpy(), position=0):
            raise DisagreementError("it does not choose the host's token")


def _step(chunks: list[Chunk], device: torch.device) -> Step:
    layout = Layout(chunks, split_budget=2)
    return Step(layout.pack().to(device), layout.shape)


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
