"""Runs the image or audio encoder of a multimodal checkpoint through transformers, for our own engine's decoder."""

import copy
import hashlib
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import transformers

from rollserve.engine.adapters.lora import Change
from rollserve.engine.adapters.merging import merged_tensors
from rollserve.engine.adapters.modules import layers_of
from rollserve.engine.media import Encoded, Integers, PromptMedia
from rollserve.engine.runners import rope
from rollserve.engine.weights.tensor import Plain
from rollserve.errors import InvalidRequestError
from rollserve.handlers.backend import MediaItem, MediaPrompt
from rollserve.handlers.checkpoint.files import Checkpoint
from rollserve.handlers.checkpoint.processor import Processor


class Family(NamedTuple):
    """What a decoder needs beside an item's vectors."""

    is_bidirectional: bool = False  # An item's tokens see each other.
    # If a token has positions in time, height and width, this says how the rotary pairs are shared among the three.
    axes: Literal["sections", "interleaved"] | None = None


TOWERS = {
    "gemma3": Family(is_bidirectional=True),
    "idefics3": Family(),
    "llava": Family(),
    "llava_next": Family(),
    "qwen2_5_vl": Family(axes="sections"),
    "qwen2_audio": Family(),
    "qwen2_vl": Family(axes="sections"),
    "qwen3_vl": Family(axes="interleaved"),
    "smolvlm": Family(),
}

_CACHE_BYTES = 256 << 20
_STUB_TOKENS = 8


class _ReachedDecoderError(Exception):
    """Ends a forward pass, and carries the keywords that the decoder was called with."""


class _Unencoded(NamedTuple):
    digest: bytes
    inputs: Any


class Tower:
    """The whole model with an empty decoder. Whatever that decoder is given is what our own one needs."""

    def __init__(
        self, model: Checkpoint, processor: Processor, changes: dict[str, Change], device: str, dtype: torch.dtype | str
    ) -> None:
        """`changes` are those of an adapter that is served as the model."""
        self.kind, self.placeholder, self._processor = processor.kind, processor.placeholder, processor
        self._config, self._family = model.config, TOWERS[model.config.model_type]
        self._token_id = getattr(model.config, f"{self.kind}_token_id")
        self._model = _merged(_load(model, dtype), changes).to(device)
        self._pause: Callable[[], None] = lambda: None
        self._cache: OrderedDict[bytes, MediaItem] = OrderedDict()  # of encoded items, by their files' digests
        self._install_hooks()

    def read(self, files: list[bytes]) -> Iterator[MediaItem]:
        self._processor.check(files)
        for file in files:
            if (digest := hashlib.sha256(file).digest()) in self._cache:
                yield self._cache[digest]
            else:
                text, inputs = self._processor.process(self._processor.decode(file))
                yield MediaItem(text, _Unencoded(digest, inputs))

    def encode(self, prompt: MediaPrompt, pause: Callable[[], None]) -> PromptMedia:
        self._pause = pause
        encoded = list(map(self._cached, prompt.items))
        places = np.flatnonzero(np.equal(prompt.token_ids, self._token_id)).astype(np.int32)
        if len(places) != sum(len(each.vectors) for each in encoded):
            raise InvalidRequestError(f"A message has the model's own placeholder for an {self.kind}. Leave it out.")
        return PromptMedia(places, encoded, is_bidirectional=self._family.is_bidirectional)

    def _cached(self, item: MediaItem) -> Encoded:
        digest, cache = item.content.digest, self._cache
        item = cache.pop(digest, item)
        encoded: Encoded = self._encode(*item.content) if isinstance(item.content, _Unencoded) else item.content
        cache[digest] = MediaItem(item.text, encoded)
        while len(cache) > 1 and sum(each.content.vectors.nbytes for each in cache.values()) > _CACHE_BYTES:
            cache.popitem(last=False)
        return encoded

    @torch.inference_mode()
    def _encode(self, digest: bytes, inputs: Any) -> Encoded:
        inputs = inputs.to(self._model.device, self._model.dtype)
        is_own = inputs["input_ids"][0] == self._token_id
        if not is_own.any():
            raise InvalidRequestError(f"The {self.kind} gets no tokens. Send a larger one.")
        try:
            self._model(**inputs, use_cache=False)
        except _ReachedDecoderError as reached:
            (given,) = reached.args
        layers = [given["inputs_embeds"][0, is_own], *(given.get("deepstack_visual_embeds") or ())]
        offsets = self._offsets(given["position_ids"][-3:, 0, is_own]) if self._family.axes else None
        return Encoded(digest, torch.stack(layers, dim=1).float().cpu().numpy(), offsets)

    def _offsets(self, positions: torch.Tensor) -> Integers:
        """Each rotary pair takes its position from one axis: time, height or width."""
        sections = np.array(rope.rope_parameters(self._config.get_text_config())["mrope_section"])
        axes = np.arange(3).repeat(sections)
        if self._family.axes == "interleaved":  # The axes take turns, and time has the pairs that are left.
            turn, axis = np.divmod(np.arange(len(axes)), 3)
            axes = np.where(turn < sections[axis], axis, 0)
        offsets: Integers = (positions - positions.min()).cpu().numpy().astype(np.int32)[axes].T
        return offsets

    def _install_hooks(self) -> None:
        def stop(module: Any, arguments: Any, keywords: dict[str, Any]) -> None:
            raise _ReachedDecoderError(keywords)

        embedding = self._model.get_input_embeddings()
        embedding.forward = lambda ids: embedding.weight.new_zeros(*ids.shape, embedding.weight.shape[1])
        for module in self._model.modules():
            if any(child is embedding for child in module.children()):
                module.register_forward_pre_hook(stop, with_kwargs=True)
            elif isinstance(module, torch.nn.Linear):
                module.register_forward_pre_hook(lambda *_: self._pause())


def _load(model: Checkpoint, dtype: torch.dtype | str) -> Any:
    config = copy.deepcopy(model.config)
    vars(config).pop("quantization_config", None)
    text = config.get_text_config()
    text.num_hidden_layers, text.vocab_size, text.pad_token_id = 0, _STUB_TOKENS, None
    if getattr(text, "layer_types", None):
        text.layer_types = []
    is_visual = hasattr(config, "vision_config")
    loader = transformers.AutoModelForImageTextToText if is_visual else transformers.AutoModelForSeq2SeqLM
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # It would list the decoder's weights as unused.
    try:
        loaded, outcome = loader.from_pretrained(
            model.fetch_folder(), config=config, dtype=dtype, ignore_mismatched_sizes=True, output_loading_info=True
        )
    finally:
        transformers.logging.set_verbosity(verbosity)
    names = [*outcome["missing_keys"], *(key if isinstance(key, str) else key[0] for key in outcome["mismatched_keys"])]
    if lacking := [name for name in names if not name.endswith(("embed_tokens.weight", "lm_head.weight"))]:
        raise ValueError(f"the checkpoint has no {min(lacking)} of the shape that config.json gives")
    return loaded.eval()


@torch.no_grad()
def _merged(model: Any, changes: dict[str, Change]) -> Any:
    if not changes:
        return model
    layers, parameters = layers_of(model), dict(model.named_parameters())
    stored = {name: _plain(name, parameter) for name, parameter in parameters.items()}
    find = layers.finder({name: name for name in layers.layers})
    if lacking := next((name for name in changes if not find(name)), None):
        raise ValueError(f"the adapter changes {lacking}, which cannot be merged. Merge it with PEFT.")
    for name, tensor in merged_tensors(stored, layers, {str(find(name)): changes[name] for name in changes}).items():
        parameters[name].copy_(torch.from_numpy(tensor.read()))
    return model


def _plain(name: str, parameter: torch.Tensor) -> Plain:
    return Plain(name, "F32", tuple(parameter.shape), lambda: parameter.detach().float().numpy())
