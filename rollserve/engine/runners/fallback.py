"""The fallback runner: one sequence at a time on transformers' own cache, for models that take no attention hook."""

import inspect
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedModel

from rollserve.engine.runners import rope
from rollserve.engine.runners.adapter_hooks import AdapterHooks
from rollserve.engine.runners.base import AdapterPacking, Runner
from rollserve.engine.runners.pretrained import describe
from rollserve.engine.sampler import Floats
from rollserve.engine.sequence import Chunk, Sequence

_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


@dataclass
class _State:
    cache: Any = None
    encoder_outputs: Any = None


class FallbackRunner(Runner):
    name = "fallback"
    paged = False
    default_prefill_tokens = 256

    def __init__(self, model: PreTrainedModel) -> None:
        config = model.config.get_text_config(decoder=True)
        self._model = model
        self._parameters = set(inspect.signature(model.forward).parameters)
        self._cache_name = next((name for name in _CACHE_NAMES if name in self._parameters), None)
        self._rope_switch = rope.switch_length(config)
        self._states: dict[int, _State] = {}
        self._adapters: AdapterHooks | None = None
        self.description = describe(model)
        self.vocab_size = config.vocab_size
        # An upper bound: keys and values as wide as the model in every layer.
        self.bytes_per_token = 2 * config.num_hidden_layers * config.hidden_size * model.dtype.itemsize

    def allocate(self, num_blocks: int) -> None:
        """Each sequence's cache grows by itself."""

    def release(self, sequence: Sequence) -> None:
        self._states.pop(sequence.rid, None)

    @torch.inference_mode()
    def forward(self, chunks: list[Chunk]) -> Floats:
        logits = []
        for chunk in chunks:
            with self._adapters.applied([chunk]) if self._adapters else nullcontext():
                logits.append(self._run(chunk))
        return torch.cat(logits).float().cpu().numpy()

    def prepare_for_adapters(self) -> AdapterPacking:
        self._adapters = AdapterHooks(self._model)
        return AdapterPacking(self._adapters.layers, self._adapters.pack)

    def _run(self, chunk: Chunk) -> torch.Tensor:
        state = self._states.setdefault(chunk.sequence.rid, _State())
        if chunk.start == self._rope_switch:
            state.cache = None
        is_seq2seq = self._model.config.is_encoder_decoder
        inputs = self._seq2seq_inputs(chunk, state) if is_seq2seq else self._decoder_inputs(chunk, state)
        if self._cache_name:
            inputs |= {self._cache_name: state.cache, "use_cache": True}
        output = self._model(**inputs)
        if self._cache_name:
            state.cache = getattr(output, self._cache_name, None)
        logits: torch.Tensor = output.logits[0, -chunk.num_logits :]
        forced = getattr(self._model.generation_config, "forced_bos_token_id", None)
        if is_seq2seq and forced is not None and chunk.sequence.num_generated == 0:  # BART's start, mBART's language
            logits = torch.full_like(logits, torch.finfo(logits.dtype).min)
            logits[:, forced] = 0
        return logits

    def _decoder_inputs(self, chunk: Chunk, state: _State) -> dict[str, Any]:
        start = 0 if state.cache is None else chunk.start
        positions = torch.arange(start, chunk.end, device=self._model.device)
        optional = {"position_ids": positions[None], "cache_position": positions, "logits_to_keep": chunk.num_logits}
        return {
            "input_ids": self._row(chunk.sequence.token_ids[start : chunk.end]),
            **{name: value for name, value in optional.items() if name in self._parameters},
        }

    def _seq2seq_inputs(self, chunk: Chunk, state: _State) -> dict[str, Any]:
        tokens, num_prompt_tokens = chunk.sequence.token_ids, chunk.sequence.num_prompt_tokens
        if state.encoder_outputs is None:
            state.encoder_outputs = self._model.get_encoder()(input_ids=self._row(tokens[:num_prompt_tokens]))
        if state.cache is not None:
            decoder_ids = chunk.token_ids
        else:
            generation = self._model.generation_config
            start = generation.decoder_start_token_id
            decoder_ids = [generation.bos_token_id if start is None else start, *tokens[num_prompt_tokens:]]
        return {"encoder_outputs": state.encoder_outputs, "decoder_input_ids": self._row(decoder_ids)}

    def _row(self, token_ids: list[int]) -> torch.Tensor:
        return torch.tensor([token_ids], device=self._model.device)
