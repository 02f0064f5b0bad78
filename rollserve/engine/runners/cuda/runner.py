"""The torch runner on CUDA. Each fast path is tried at start-up, and left out with a warning if it fails."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor
from transformers import PreTrainedModel

from rollserve.engine.adapters.lora import Lora
from rollserve.engine.media import has_vectors, step_media
from rollserve.engine.runners.adapter_hooks import HookedAdapter
from rollserve.engine.runners.base import AdapterPacking, DeviceRunner, UnsupportedModelError
from rollserve.engine.runners.cuda import trial
from rollserve.engine.runners.cuda.adapters import FusedAdapter, fuse
from rollserve.engine.runners.cuda.attention import KernelBatch
from rollserve.engine.runners.cuda.decoder import FusedDecoder
from rollserve.engine.runners.cuda.device import Gpu, upload
from rollserve.engine.runners.cuda.graphs import Graphs, graph_shapes, with_adapters
from rollserve.engine.runners.cuda.sampling import DeviceSampler
from rollserve.engine.runners.cuda.step import Layout, Shape, Step
from rollserve.engine.runners.hooked import HookedModel
from rollserve.engine.runners.paged_attention import PagedCache
from rollserve.engine.runners.pretrained import describe
from rollserve.engine.sampler import Draw, Drawn, Floats
from rollserve.engine.sequence import Chunk, Sequence, blocks_for
from rollserve.engine.weights.tensor import Array
from rollserve.errors import OutOfMemoryError

logger = logging.getLogger(__name__)

_SLACK_BYTES = 256 << 20  # This covers the allocator's rounding and fragmentation.
_PROGRAMS_PER_PROCESSOR = 4  # of decode's attention. One computes while the others wait for memory.
_COSTLIEST_DRAW = Draw(wants_logprob=True, num_top_logprobs=1)


class CudaRunner(DeviceRunner):
    name = "torch"
    default_prefill_tokens = 2048

    @torch.inference_mode()
    def __init__(
        self, model: PreTrainedModel, max_length: int, gpu: Gpu, max_sequences: int, max_prefill_tokens: int | None
    ) -> None:
        """Takes the model over, or raises UnsupportedModelError and leaves it as it was."""
        hooked = self._model = HookedModel(model, max_length)
        self._gpu = gpu
        self._max_length = max_length
        self._max_sequences = max_sequences
        self._max_prefill_tokens = max_prefill_tokens or self.default_prefill_tokens
        self._split_budget = -(-gpu.num_processors(model.device) * _PROGRAMS_PER_PROCESSOR // hooked.num_kv_heads)
        self._sampler = DeviceSampler(hooked.num_logits, max_sequences, model.device)
        self._graphs: Graphs | None = None
        self._decoder: FusedDecoder | None = None
        self.uses_kernels = self.uses_graphs = self.fuses_adapters = self._takes_adapters = False
        with _optional("Serving with torch's attention and sampling on the host", "the Triton kernels"):
            trial.check_attention(hooked)
            trial.check_sampler(self._sampler, hooked.num_logits, model.device)
            self.uses_kernels = True
        if self.uses_kernels:  # torch's attention has other shapes at every step.
            self.uses_graphs = not hooked.is_split  # A graph belongs to one device.
            with _optional("Serving with transformers' layers", "the fused kernels"):
                trial.check_decoder(decoder := FusedDecoder(model), hooked)
                self._decoder = decoder
        kernels = "fused kernels" if self._decoder else f"{'Triton' if self.uses_kernels else 'torch'} attention"
        self.description = f"{describe(model)}, {kernels}"
        self.vocab_size = hooked.vocab_size
        self.bytes_per_token = hooked.bytes_per_token.total()

    @property
    def can_draw(self) -> bool:
        return self.uses_kernels

    @property
    def is_fused(self) -> bool:
        return self._decoder is not None

    @torch.inference_mode()
    def room_for_cache(self, utilization: float, share: float) -> int:
        """Measures what serving needs besides the cache, with the largest graphs and the heaviest step."""
        sizes, shapes, heaviest = self._model.bytes_per_token, self._graph_shapes(), self._heaviest_step()
        self._gpu.trim()
        at_rest = {device: self._gpu.memory(device).reserved for device in sizes}
        with _refusing_if_full("one step", "option.max_rolling_batch_prefill_tokens or option.max_model_len"):
            self._prepare(1, list({max(shapes), max(shapes, key=lambda shape: shape.num_logits)}))
            if self._takes_adapters and self._decoder:
                self._run_hooked(heaviest)  # Some adapters need transformers' layers, which use more memory.
            self.start(heaviest)
            if self.can_draw:
                self.draw(list(range(self._max_sequences)), [_COSTLIEST_DRAW] * self._max_sequences)()
        num_tokens = []
        for device, bytes_per_token in sizes.items():
            memory = self._gpu.memory(device)
            working = memory.reserved - at_rest[device]  # `free` would vary with other workers.
            ours = (memory.spare(utilization) + working) * share
            logger.info("%s: %d MB set aside for activations and graphs", device, (working + _SLACK_BYTES) >> 20)
            num_tokens.append(int(ours - working - _SLACK_BYTES) // bytes_per_token)
        return max(0, min(num_tokens)) * self.bytes_per_token

    @torch.inference_mode()
    def allocate(self, num_blocks: int) -> None:
        with _refusing_if_full("the KV cache", "option.kv_cache_mb or option.gpu_memory_utilization"):
            self._prepare(num_blocks, self._graph_shapes())
        if self._graphs:
            logger.info("running steps as CUDA graphs")

    @torch.inference_mode()
    def start(self, chunks: list[Chunk]) -> None:
        self._logits = torch.empty(0)  # The last step's may be large.
        adapters = (chunk.sequence.adapter.weights for chunk in chunks if chunk.sequence.adapter)
        needs_hooks = any(map(has_vectors, chunks)) or not all(isinstance(each, FusedAdapter) for each in adapters)
        if needs_hooks or not self.uses_kernels:
            self._logits = self._run_hooked(chunks)
            return
        layout = Layout(chunks, self._split_budget)
        replayed = self._graphs.run(layout) if self._graphs else None
        self._logits = self._compute(self._cache, self._upload(layout)) if replayed is None else replayed

    @torch.inference_mode()
    def read_logits(self, rows: slice) -> Floats:
        return self._logits[rows].cpu().float().numpy()  # Widening after the copy halves the transfer.

    @torch.inference_mode()
    def draw(self, rows: list[int], draws: list[Draw]) -> Callable[[], list[Drawn]]:
        is_prefix = rows[-1] == len(rows) - 1
        logits = (
            self._logits[: len(rows)] if is_prefix else self._logits[upload(torch.tensor(rows), self._logits.device)]
        )
        return self._sampler.draw(logits.to(self._model.device, torch.float32, copy=True), draws)

    @torch.inference_mode()
    def prepare_for_adapters(self) -> AdapterPacking:
        hooked, self._takes_adapters = self._model.prepare_for_adapters(), True
        if (decoder := self._decoder) is None:
            return hooked
        with _optional("Applying adapters in transformers' layers", "the adapters' kernels"):
            trial.check_adapters(decoder, self._model, hooked.layers)
            self.fuses_adapters = True

        def pack(lora: Lora, narrow: Callable[[Array], Array]) -> tuple[HookedAdapter, int]:
            adapter, num_bytes = hooked.pack(lora, narrow)
            return fuse(adapter, decoder.adaptable, self._model.device), num_bytes

        return hooked._replace(pack=pack) if self.fuses_adapters else hooked

    def _upload(self, layout: Layout) -> Step:
        return Step(upload(layout.pack(), self._model.device), layout.shape)

    def _compute(self, cache: PagedCache, step: Step, *, may_fuse: bool = True) -> Tensor:
        token_ids = self._sampler.resolve(step.token_ids)
        if self._decoder and may_fuse:
            return self._decoder(cache, step, token_ids)
        return self._model(KernelBatch(cache, step), token_ids, step.positions, step.logit_rows)

    def _run_hooked(self, chunks: list[Chunk]) -> Tensor:
        with self._model.adapted_for(chunks):
            media = step_media(chunks)
            if not self.uses_kernels or (media and media.visible_ends is not None):  # The kernels are causal.
                return self._model.run(self._cache, chunks, self._sampler.resolve)
            with self._model.given(media):
                return self._compute(self._cache, self._upload(Layout(chunks, self._split_budget)), may_fuse=False)

    def _graph_shapes(self) -> list[Shape]:
        shapes = graph_shapes(self._max_sequences, self._max_prefill_tokens, self._split_budget)
        return with_adapters(shapes) if self.fuses_adapters else shapes

    def _prepare(self, num_blocks: int, shapes: list[Shape]) -> None:
        """Makes the cache, with a spare block beyond the scheduler's, and the graphs, which hold its address."""
        self._graphs, self._logits, self._cache = None, torch.empty(0), PagedCache(num_blocks + 1)
        self._gpu.trim()
        # Padding is stored at the start of the spare block, so the probe uses block 0, which no request has yet.
        probe = Sequence(-1, [1, 2, 3, 4], 4, 3, block_table=[0])
        self.start([Chunk(probe, 0, 3, 0)])  # The first write allocates the cache.
        if not self.uses_graphs:
            return
        with _optional("Serving without CUDA graphs", "recording them"):
            graphs = Graphs(
                partial(self._compute, self._cache),
                self._gpu.recorder(),
                shapes,
                device=self._model.device,
                max_length=self._max_length,
                spare_block=num_blocks,
            )
            for chunk in (Chunk(probe, 0, 3, 1), Chunk(probe, 3, 4, 1)):
                replayed = graphs.run(layout := Layout([chunk], self._split_budget))
                if replayed is None:
                    continue
                if not self._model.agree(replayed[:1], self._compute(self._cache, self._upload(layout))):
                    raise trial.DisagreementError("a replay does not give the model's logits")
            self._graphs = graphs
        self.uses_graphs = self._graphs is not None

    def _heaviest_step(self) -> list[Chunk]:
        """Builds a full batch and a full, scored prefill budget at the window's end. All tokens share one block."""
        end = self._max_length
        sequence = Sequence(-1, [0] * end, end, 0, block_table=[0] * blocks_for(end))
        budget = min(self._max_prefill_tokens, self._max_sequences * end)
        prompts = [min(end, budget - done) for done in range(0, budget, end)]
        return [Chunk(sequence, end - length, end, length) for length in [1] * self._max_sequences + prompts]


@contextmanager
def _optional(fallback: str, fast_path: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except UnsupportedModelError as reason:
        logger.info("%s. The reason for not using %s: %s", fallback, fast_path, reason)
    except Exception as error:  # The installed compiler and driver, and the model's own code, may raise anything.
        logger.warning("%s, which is slower, as %s failed: %r", fallback, fast_path, error)


@contextmanager
def _refusing_if_full(what: str, settings: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise OutOfMemoryError(f"The GPU has too little memory left for {what}. Lower {settings}.") from error
