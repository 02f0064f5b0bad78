"""Streams transformers' own `generate`, for DJL's legacy streams."""

import contextlib
import functools
import queue
import threading
from collections.abc import Generator, Iterator
from typing import Any

import torch

from rollserve.errors import InvalidRequestError
from rollserve.handlers.huggingface import generating, padding
from rollserve.worker.text.detokenizer import Detokenizer
from rollserve.worker.text.vocabulary import Vocabulary


class _Streamer:
    def __init__(self, num_prompts: int) -> None:
        self._num_prompts = num_prompts
        self.steps: queue.SimpleQueue[list[list[int]] | BaseException | None] = queue.SimpleQueue()
        self.is_abandoned = False

    def put(self, tokens: torch.Tensor) -> None:
        if self.is_abandoned:
            raise GeneratorExit
        self.steps.put(tokens.reshape(self._num_prompts, -1).tolist())

    def end(self) -> None:
        self.steps.put(None)


def stream_texts(model: Any, tokenizer: Any, prompts: list[str], parameters: dict[str, Any]) -> Iterator[list[str]]:
    """Each step yields a piece of text per prompt. Closing the iterator stops the generation."""
    options = generating.translated(generating.with_lmi_defaults(parameters, model), tokenizer)
    for name in ("num_beams", "num_return_sequences"):
        if options.get(name, 1) > 1:
            raise InvalidRequestError(f"A stream has one text for each input. Set parameters.{name} to 1.")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    options = {"pad_token_id": tokenizer.pad_token_id} | options
    if all(prompts) and padding.suits(model, options):
        yield from _stream_batch(model, tokenizer, prompts, **options)
        return
    for index, prompt in enumerate(prompts):  # Padding would change the texts, so the prompts take turns.
        with contextlib.closing(_stream_batch(model, tokenizer, [prompt], **options)) as steps:
            for (piece,) in steps:
                yield [piece if place == index else "" for place in range(len(prompts))]


@functools.cache
def _vocabulary(tokenizer: Any) -> Vocabulary:
    return Vocabulary(tokenizer)


def _stream_batch(
    model: Any, tokenizer: Any, prompts: list[str], /, seed: int | None = None, **options: Any
) -> Generator[list[str], None, None]:
    side = "right" if model.config.is_encoder_decoder else "left"
    encoded = tokenizer(prompts, padding=True, padding_side=side, return_tensors="pt").to(model.device)
    if encoded["input_ids"].numel():  # Given no tokens, `generate` begins with the model's start token.
        options |= {name: encoded[name] for name in ("input_ids", "attention_mask")}
    streamer = _Streamer(len(prompts))

    def generate() -> None:
        try:
            with generating.seeded(seed), generating.explained():
                model.generate(streamer=streamer, **options)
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
                yield ["".join(map(each.push, ids)) for each, ids in zip(detokenizers, step, strict=True)]
            else:  # The first step holds the prompts.
                detokenizers = [Detokenizer(_vocabulary(tokenizer), prompt_ids) for prompt_ids in step]
        if any(rest := [detokenizer.flush() for detokenizer in detokenizers]):
            yield rest
    finally:
        streamer.is_abandoned = True
        thread.join()
