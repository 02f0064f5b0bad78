"""Streams a transformers model's generation, for handlers that load their own."""

from collections.abc import Callable, Iterator
from typing import Any


class StreamingUtils:
    DEFAULT_MAX_NEW_TOKENS = 50

    @staticmethod
    def get_stream_generator(execution_engine: str) -> Callable[..., Iterator[list[str]]]:
        """Every engine's name gives the same generator."""
        return StreamingUtils.use_hf_default_streamer

    @staticmethod
    def use_hf_default_streamer(
        model: Any, tokenizer: Any, inputs: str | list[str], device: Any = None, **parameters: Any
    ) -> Iterator[list[str]]:
        """Each step yields a piece of text per input. The model's own device is used."""
        from rollserve.handlers.huggingface.parameters import check_generate_arguments
        from rollserve.worker.text.token_stream import stream_texts

        length = {} if "max_length" in parameters else {"max_new_tokens": StreamingUtils.DEFAULT_MAX_NEW_TOKENS}
        prompts = [inputs] if isinstance(inputs, str) else inputs
        options = check_generate_arguments(length | parameters, from_handler=True)
        return stream_texts(model, tokenizer, prompts, options)
