"""The torch runner on CUDA. Each fast path is tried at start-up, and left out with a warning if it fails."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from transformers import PreTrainedModel

from rollserve.engine.runners.base import DeviceRunner
from rollserve.engine.runners.cuda.attention import KernelBatch
from rollserve.engine.runners.cuda.device import Gpu
from rollserve.engine.runners.cuda.graphs import DecodeGraphs
from rollserve.engine.runners.cuda.sampling import draw_tokens
from rollserve.engine.runners.cuda.step import Step
from rollserve.engine.runners.cuda.trial import DisagreementError, check_kernels
from rollserve.engine.runners.hooked import HookedModel
from rollserve.engine.runners.paged_attention import PagedCache
from rollserve.engine.runners.pretrained import describe
from rollserve.engine.sampler import Draw, Drawn, Floats
from rollserve.engine.sequence import Chunk, Sequence, blocks_for
from rollserve.errors import OutOfMemoryError

logger = logging.getLogger(__name__)

_SLACK_BYTES = 256 << 20  # This covers the allocator's rounding and fragmentation.
_COSTLIEST_DRAW = Draw(temperature=1.0, top_k=2, top_p=0.5, min_p=0.0, fraction=0.0, wants_logprob=True)


class CudaRunner(DeviceRunner):
    name = "torch"
    default_prefill_tokens = 2048

    def __init__(
        self, model: PreTrainedModel, max_length: int, gpu: Gpu, max_sequences: int, max_prefill_tokens: int | None
    ) -> None:
        """Takes the model over, or raises UnsupportedModelError and leaves it as it was."""
        self._model = HookedModel(model, max_length)
        self._gpu = gpu
        self._num_processors = gpu.num_processors(model.device)
        self._max_length = max_length
        self._max_sequences = max_sequences
        self._max_prefill_tokens = max_prefill_tokens or self.default_prefill_tokens
        self._graphs: DecodeGraphs | None = None
        self.uses_kernels = self._kernels_work()
        # A graph belongs to one device, and torch's attention has other shapes at every step.
        self.uses_graphs = self.uses_kernels and not self._model.is_split
        self.description = f"{describe(model)}, {'Triton' if self.uses_kernels else 'torch'} attention"
        self.vocab_size = self._model.vocab_size
        self.bytes_per_token = self._model.bytes_per_token.total()

    @torch.inference_mode()
    def room_for_cache(self, utilization: float, share: float) -> int:
        """Measures what serving needs besides the cache, by recording the graphs and running the heaviest step."""
        sizes = self._model.bytes_per_token
        self._gpu.trim()
        at_rest = {device: self._gpu.memory(device).reserved for device in sizes}
        with _refusing_if_full("one step", "option.max_rolling_batch_prefill_tokens or option.max_model_len"):
            self._prepare(num_blocks=0)
            logits = self._logits(self._heaviest_step())
            draw_tokens(logits[: self._max_sequences].clone(), [_COSTLIEST_DRAW] * self._max_sequences)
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
            self._prepare(num_blocks)
        if self._graphs:
            logger.info("decoding with CUDA graphs")

    @torch.inference_mode()
    def forward(self, chunks: list[Chunk]) -> Floats:
        return _to_host(self._logits(chunks))

    @torch.inference_mode()
    def forward_and_draw(self, chunks: list[Chunk], draws: list[Draw | None]) -> list[Drawn | Floats]:
        logits = self._logits(chunks)
        wanted = [draw for draw in draws if draw]
        if len(wanted) == len(chunks):
            return list(draw_tokens(logits, wanted))
        pieces = list(zip(logits.split([chunk.num_logits for chunk in chunks]), draws, strict=True))
        drawn = iter(draw_tokens(torch.cat([rows for rows, draw in pieces if draw]), wanted) if wanted else ())
        return [next(drawn) if draw else _to_host(rows) for rows, draw in pieces]

    def _logits(self, chunks: list[Chunk]) -> torch.Tensor:
        if self._graphs and self._graphs.can_run(chunks):
            return self._graphs.run(chunks)
        if not self.uses_kernels:
            return self._model.run(self._cache, chunks)
        logits = _run_step(self._model, self._cache, self._num_processors, Step.pack(chunks).on(self._model.device))
        return logits[: sum(chunk.num_logits for chunk in chunks)]

    @torch.inference_mode()
    def _kernels_work(self) -> bool:
        try:
            check_kernels(self._model, self._num_processors)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # The installed compiler and driver may raise anything.
            logger.warning("Serving with torch's attention, which is slower, as the Triton kernels failed: %r", error)
            return False
        return True

    def _prepare(self, num_blocks: int) -> None:
        """Makes the cache, with a spare block beyond the scheduler's, and the graphs, which hold its address."""
        self._graphs, self._cache = None, PagedCache(num_blocks + 1)
        self._gpu.trim()
        probe = Sequence(-1, [1, 2, 3, 4], 4, 3, block_table=[num_blocks])
        prefill, decode = [Chunk(probe, 0, 3, 0)], [Chunk(probe, 3, 4, 1)]
        self._logits(prefill)  # The first write allocates the cache.
        if not self.uses_graphs:
            return
        try:
            graphs = DecodeGraphs(
                partial(_run_step, self._model, self._cache, self._num_processors),
                self._gpu.recorder(),
                device=self._model.device,
                max_sequences=self._max_sequences,
                max_length=self._max_length,
                spare_block=num_blocks,
            )
            self._logits(prefill)  # Padding has overwritten the probe's block.
            if not self._model.agree(graphs.run(decode), self._logits(decode)):
                raise DisagreementError("a replay does not give the model's logits")
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # The model's code may do things that a graph cannot record.
            logger.warning("Decoding without CUDA graphs, which is slower, as recording them failed: %r", error)
            self.uses_graphs = False
        else:
            self._graphs = graphs

    def _heaviest_step(self) -> list[Chunk]:
        """Builds a full batch and a full, scored prefill budget at the window's end. All tokens share one block."""
        end = self._max_length
        sequence = Sequence(-1, [0] * end, end, 0, block_table=[0] * blocks_for(end))
        budget = min(self._max_prefill_tokens, self._max_sequences * end)
        prompts = [min(end, budget - done) for done in range(0, budget, end)]
        return [Chunk(sequence, end - length, end, length) for length in [1] * self._max_sequences + prompts]


def _run_step(model: HookedModel, cache: PagedCache, num_processors: int, step: Step) -> torch.Tensor:
    return model(KernelBatch(cache, step, num_processors), step.token_ids, step.positions, step.logit_rows)


def _to_host(logits: torch.Tensor) -> Floats:
    return logits.cpu().float().numpy()  # Widening after the copy halves the transfer.


@contextmanager
def _refusing_if_full(what: str, settings: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise OutOfMemoryError(f"The GPU has too little memory left for {what}. Lower {settings}.") from error
