"""The torch runner: transformers' own model, with our paged attention in its attention hook."""

import inspect

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AttentionInterface, PreTrainedModel

from rollserve.engine.runners.base import Runner, UnsupportedModelError
from rollserve.engine.runners.paged_attention import PagedBatch, PagedCache, paged_attention
from rollserve.engine.runners.pretrained import describe
from rollserve.engine.sequence import Chunk, Sequence

_HOOK = "rollserve"
_LAYER_TYPES = {"full_attention", "sliding_attention"}


class TorchRunner(Runner):
    name = "torch"

    def __init__(self, model: PreTrainedModel, max_length: int) -> None:
        """Takes the model over, or raises UnsupportedModelError and leaves it as it was."""
        config = model.config.get_text_config()
        if model.config.is_encoder_decoder or not model.is_backend_compatible():
            raise UnsupportedModelError("the model takes no attention hook")
        if others := set(getattr(config, "layer_types", None) or ()) - _LAYER_TYPES:
            raise UnsupportedModelError(f"it lacks layers of type {min(others)}")
        self._model = model
        self._selects_logits = "logits_to_keep" in inspect.signature(model.forward).parameters
        self._needs_window = 0 < (getattr(config, "sliding_window", None) or 0) < max_length
        self.description = describe(model)
        self.default_prefill_tokens = 256 if model.device.type == "cpu" else 2048
        self._install_hook()

    def allocate(self, num_blocks: int) -> None:
        self._cache = PagedCache(num_blocks)

    @torch.inference_mode()
    def forward(self, chunks: list[Chunk]) -> NDArray[np.float32]:
        device = self._model.device
        batch = PagedBatch(self._cache, chunks, device)
        token_ids = [token for chunk in chunks for token in chunk.token_ids]
        positions = [position for chunk in chunks for position in range(chunk.start, chunk.end)]
        ends = [span.rows.stop for span in batch.spans]
        wanted = [row for chunk, end in zip(chunks, ends, strict=True) for row in range(end - chunk.num_logits, end)]
        rows = torch.tensor(wanted or [0], device=device)
        logits = self._model(
            input_ids=torch.tensor([token_ids], device=device),
            position_ids=torch.tensor([positions], device=device),
            use_cache=False,
            paged_batch=batch,
            **({"logits_to_keep": rows} if self._selects_logits else {}),
        ).logits[0]
        if self._needs_window and not batch.was_told_window:
            raise UnsupportedModelError("the model keeps its sliding window from the attention hook")
        selected: torch.Tensor = logits if self._selects_logits else logits[rows]
        return selected[: len(wanted)].float().cpu().numpy()

    def _install_hook(self) -> None:
        """Accepts the hook only if it reproduces the model's own logits.

        The trial splits a prompt over two steps and packs another in front of it. That exposes a model which keeps
        state outside attention, ignores the positions that it is given, or puts more than causality in its mask.
        """
        model = self._model
        vocab_size = model.get_input_embeddings().weight.shape[0]
        tokens = torch.randint(vocab_size, (12,), generator=torch.Generator().manual_seed(0)).tolist()
        with torch.inference_mode():
            expected = model(input_ids=torch.tensor([tokens], device=model.device)).logits[0, 7:].float().cpu().numpy()
        prompt, other = Sequence(0, tokens, 12, 7, block_table=[0]), Sequence(1, tokens[::-1], 12, 11, block_table=[1])
        own_attention = model.config._attn_implementation
        AttentionInterface.register(_HOOK, paged_attention)
        self.allocate(2)
        try:
            model.set_attn_implementation(_HOOK)
            self.forward([Chunk(prompt, 0, 7, 0)])
            actual = self.forward([Chunk(other, 0, 3, 0), Chunk(prompt, 7, 12, 5)])
            tolerance = 1e-2 if model.dtype == torch.float32 else 1e-1
            if not np.linalg.norm(_centred(actual - expected)) <= tolerance * np.linalg.norm(_centred(expected)):
                raise UnsupportedModelError("paged attention does not reproduce the model's own logits")
        except Exception as error:
            model.set_attn_implementation(own_attention)
            if isinstance(error, UnsupportedModelError):
                raise
            raise UnsupportedModelError(f"the model fails with paged attention: {error!r}") from error
        self.vocab_size = min(vocab_size, expected.shape[-1])
        self.bytes_per_token = self._cache.bytes_per_token


def _centred(logits: NDArray[np.float32]) -> NDArray[np.float32]:
    """Adding a constant to a row of logits changes nothing, and some models add a large one."""
    centred: NDArray[np.float32] = logits - logits.mean(axis=-1, keepdims=True)
    return centred
