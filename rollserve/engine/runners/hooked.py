"""The torch runner: transformers' own model, with our paged attention in its attention hook."""

import inspect
import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor
from transformers import AttentionInterface, PretrainedConfig, PreTrainedModel

from rollserve.engine.media import StepMedia, step_media
from rollserve.engine.runners.adapter_hooks import TRIAL_LOGITS, TRIAL_TOKENS, AdapterHooks
from rollserve.engine.runners.base import AdapterPacking, Runner, UnsupportedModelError
from rollserve.engine.runners.media_hooks import with_media
from rollserve.engine.runners.paged_attention import Batch, PagedBatch, PagedCache, paged_attention
from rollserve.engine.runners.pretrained import describe
from rollserve.engine.sampler import Floats
from rollserve.engine.sequence import Chunk, Sequence

logger = logging.getLogger(__name__)

_HOOK = "rollserve"
_LAYER_TYPES = {"full_attention", "sliding_attention"}


class TorchRunner(Runner):
    name = "torch"
    default_prefill_tokens = 256

    def __init__(self, model: PreTrainedModel, max_length: int) -> None:
        """Takes the model over, or raises UnsupportedModelError and leaves it as it was."""
        self._model = HookedModel(model, max_length)
        self.description = describe(model)
        self.vocab_size = self._model.vocab_size
        self.bytes_per_token = self._model.bytes_per_token.total()

    def allocate(self, num_blocks: int) -> None:
        self._cache = PagedCache(num_blocks)

    @torch.inference_mode()
    def forward(self, chunks: list[Chunk]) -> Floats:
        with self._model.adapted_for(chunks):
            return self._model.run(self._cache, chunks).float().cpu().numpy()

    def prepare_for_adapters(self) -> AdapterPacking:
        return self._model.prepare_for_adapters()


def check_hookable(config: PretrainedConfig, model_class: type[PreTrainedModel] | None) -> None:
    """`model_class` is None for a model's own code, which is not imported yet."""
    if config.is_encoder_decoder or (model_class and not model_class.is_backend_compatible()):
        raise UnsupportedModelError("the model takes no attention hook")
    if others := set(getattr(config.get_text_config(), "layer_types", None) or ()) - _LAYER_TYPES:
        raise UnsupportedModelError(f"it lacks layers of type {min(others)}")


class HookedModel:
    """A model whose attention is computed by the Batch passed to it."""

    def __init__(self, model: PreTrainedModel, max_length: int) -> None:
        config = model.config.get_text_config()
        check_hookable(model.config, type(model))
        self.device: torch.device = model.device
        self.dtype: torch.dtype = model.dtype
        self.is_split = len({weight.device for weight in model.parameters()}) > 1
        self._model = model
        self._selects_logits = "logits_to_keep" in inspect.signature(model.forward).parameters
        self._needs_window = 0 < (getattr(config, "sliding_window", None) or 0) < max_length
        self._adapters: AdapterHooks | None = None
        self._install_hook()

    def __call__(self, batch: Batch, token_ids: Tensor, positions: Tensor, rows: Tensor) -> Tensor:
        """Returns the logits at `rows` of the packed tokens. `rows` must not be empty."""
        # accelerate moves a tensor to the first device, and the hidden states that it would index are on the last.
        index = rows.tolist() if self.is_split else rows
        logits: Tensor = self._model(
            input_ids=token_ids[None],
            position_ids=positions[None],
            use_cache=False,
            paged_batch=batch,
            **({"logits_to_keep": index} if self._selects_logits else {}),
        ).logits[0]
        if self._needs_window and not batch.has_seen_window:
            raise UnsupportedModelError("the model keeps its sliding window from the attention hook")
        return logits if self._selects_logits else logits[index]

    def run(
        self, cache: PagedCache, chunks: list[Chunk], resolve: Callable[[Tensor], Tensor] = lambda ids: ids
    ) -> Tensor:
        """Computes the chunks' logits with torch's attention. `resolve` replaces placeholders among the token ids."""
        token_ids = [token for chunk in chunks for token in chunk.token_ids]
        positions = [position for chunk in chunks for position in range(chunk.start, chunk.end)]
        rows, media = logit_rows(chunks), step_media(chunks)
        ids, *inputs = (torch.tensor(numbers, device=self.device) for numbers in (token_ids, positions, rows or [0]))
        batch = PagedBatch(cache, chunks, self.device, media and media.visible_ends)
        with self.given(media):
            return self(batch, resolve(ids), *inputs)[: len(rows)]

    def given(self, media: StepMedia | None) -> AbstractContextManager[None]:
        return with_media(self._model, media)

    def prepare_for_adapters(self) -> AdapterPacking:
        trial = Chunk(Sequence(0, [0] * TRIAL_TOKENS, TRIAL_TOKENS, 0, block_table=[0]), 0, TRIAL_TOKENS, TRIAL_LOGITS)
        self._adapters = AdapterHooks(self._model, lambda: self.run(PagedCache(1), [trial]))
        return AdapterPacking(self._adapters.layers, self._adapters.pack)

    def adapted_for(self, chunks: list[Chunk]) -> AbstractContextManager[None]:
        return self._adapters.applied(chunks) if self._adapters else nullcontext()

    def agree(self, actual: Tensor, expected: Tensor) -> bool:
        """Whether two sets of logits differ by no more than rounding explains."""
        tolerance = 1e-2 if self.dtype == torch.float32 else 1e-1
        return bool((_centred(actual) - _centred(expected)).norm() <= tolerance * _centred(expected).norm())

    def _install_hook(self) -> None:
        """Accepts the hook only if it reproduces the model's own logits.

        The trial splits a prompt over two steps and packs another in front of it. That exposes a model which keeps
        state outside attention, ignores the positions that it is given, or puts more than causality in its mask.
        """
        model = self._model
        vocab_size = model.get_input_embeddings().weight.shape[0]
        tokens = torch.randint(vocab_size, (12,), generator=torch.Generator().manual_seed(0)).tolist()
        with torch.inference_mode():
            expected = model(input_ids=torch.tensor([tokens], device=model.device)).logits[0, 7:]
        prompt, other = Sequence(0, tokens, 12, 7, block_table=[0]), Sequence(1, tokens[::-1], 12, 11, block_table=[1])
        own_attention = model.config._attn_implementation
        AttentionInterface.register(_HOOK, paged_attention)
        cache = PagedCache(2)
        try:
            model.set_attn_implementation(_HOOK)
            with torch.inference_mode():
                self.run(cache, [Chunk(prompt, 0, 7, 0)])
                actual = self.run(cache, [Chunk(other, 0, 3, 0), Chunk(prompt, 7, 12, 5)])
            if not self.agree(actual, expected):
                raise UnsupportedModelError("paged attention does not reproduce the model's own logits")
        except Exception as error:
            model.set_attn_implementation(own_attention)
            if isinstance(error, UnsupportedModelError | torch.OutOfMemoryError):
                raise
            logger.warning("The torch runner cannot serve, as the trial of paged attention failed: %r", error)
            raise UnsupportedModelError(f"the model fails with paged attention: {error!r}") from error
        self.vocab_size: int = min(vocab_size, expected.shape[-1])
        self.num_logits: int = expected.shape[-1]
        self.num_kv_heads: int = cache.layers[0][0].shape[1]
        self.bytes_per_token = cache.bytes_per_token


def logit_rows(chunks: list[Chunk]) -> list[int]:
    """Returns the indices of the packed tokens that need logits."""
    rows: list[int] = []
    end = 0
    for chunk in chunks:
        end += chunk.end - chunk.start
        rows += range(end - chunk.num_logits, end)
    return rows


def _centred(logits: Tensor) -> Tensor:
    """Adding a constant to a row of logits changes nothing, and some models add a large one."""
    return logits.float() - logits.float().mean(dim=-1, keepdim=True)
