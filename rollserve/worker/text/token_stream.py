"""Streams transformers' own `generate`, for DJL's legacy streams."""

import queue
import threading
from collections.abc import Iterator
from typing import Any

import torch

from rollserve.worker.text.detokenizer import Detokenizer
from rollserve.worker.text.vocabulary import Vocabulary

_vocabularies: dict[int, tuple[Any, Vocabulary]] = {}  # Holding each tokenizer keeps its id() from being reused.


class _Streamer:
    def __init__(self) -> None:
        self.steps: queue.SimpleQueue[list[Any] | BaseException | None] = queue.SimpleQueue()
        self.is_abandoned = False

    def put(self, tokens: torch.Tensor) -> None:
        if self.is_abandoned:
            raise GeneratorExit
        self.steps.put(tokens.tolist())

    def end(self) -> None:
        self.steps.put(None)


def stream_texts(model: Any, tokenizer: Any, prompts: list[str], options: dict[str, Any]) -> Iterator[list[str]]:
    """Each step yields a piece of text per prompt. Closing the iterator stops the generation."""
    if id(tokenizer) not in _vocabularies:
        _vocabularies[id(tokenizer)] = tokenizer, Vocabulary(tokenizer)
    vocabulary = _vocabularies[id(tokenizer)][1]
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    side = "right" if model.config.is_encoder_decoder else "left"
    encoded = tokenizer(prompts, padding=True, padding_side=side, return_tensors="pt").to(model.device)
    options = {"pad_token_id": tokenizer.pad_token_id} | options
    streamer = _Streamer()

    def generate() -> None:
        try:
            if "seed" in options:
                torch.manual_seed(options.pop("seed"))
            model.generate(encoded["input_ids"], attention_mask=encoded["attention_mask"], streamer=streamer, **options)
        except BaseException as error:
            streamer.steps.put(error)

    thread = threading.Thread(target=generate, daemon=True)
    thread.start()
    detokenizers: list[Detokenizer] = []
    try:
        while (step := streamer.steps.get()) is not None:
            if isinstance(step, BaseException):
                raise step
            if detokenizers:
                yield [detokenizer.push(token) for detokenizer, token in zip(detokenizers, step, strict=True)]
            else:  # The first step holds the prompts.
                detokenizers = [Detokenizer(vocabulary, prompt_ids) for prompt_ids in step]
        if any(rest := [detokenizer.flush() for detokenizer in detokenizers]):
            yield rest
    finally:
        streamer.is_abandoned = True
        thread.join()
