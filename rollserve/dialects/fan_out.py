"""Limits the number and total size of one request's sequences."""

import itertools
from collections.abc import Sequence

import msgspec

from rollserve import limits
from rollserve.errors import InvalidRequestError
from rollserve.protocol import Chat, Generation


def check_num_sequences(count: int) -> None:
    if count > limits.MAX_SEQUENCES:
        raise InvalidRequestError(
            f"The request makes {count} sequences or more (prompts times n), and the limit is {limits.MAX_SEQUENCES}. "
            "Split it."
        )


class FanOut:
    """A running total. Sequences share their prompt here, but a worker is sent a copy for each."""

    def __init__(self) -> None:
        self._num_sequences = self._num_bytes = self._num_ids = self._num_values = 0

    def add(self, generations: Sequence[Generation]) -> None:
        """The generations have the same parameters."""
        self._num_sequences += len(generations)
        check_num_sequences(self._num_sequences)
        parameter_bytes = _size_of(msgspec.structs.replace(generations[0], prompt=""))
        for _, (first, *others) in itertools.groupby(generations, key=lambda generation: id(generation.prompt)):
            num_bytes = _size_of(first.prompt) + parameter_bytes
            self._num_bytes += num_bytes * (1 + len(others))
            if self._num_bytes > limits.MAX_FAN_OUT_BYTES:
                raise InvalidRequestError(
                    "The request's sequences, each with its prompt and parameters, add up to more than the limit of "
                    f"{limits.MAX_FAN_OUT_BYTES} bytes. Lower n, or split the request."
                )
            media = first.prompt.media if isinstance(first.prompt, Chat) else []
            if num_bytes - sum(len(each.data) for each in media) > limits.MAX_PROMPT_BYTES:
                raise InvalidRequestError(
                    f"A prompt is larger than the limit of {limits.MAX_PROMPT_BYTES} bytes. Shorten the prompt."
                )
            if isinstance(first.prompt, list):
                self._count_ids(first.prompt)
            elif isinstance(first.prompt, Chat):
                self._count_values(first.prompt)

    def _count_ids(self, prompt: list[int]) -> None:
        self._num_ids += len(prompt)
        if self._num_ids > limits.MAX_PROMPT_IDS:
            raise InvalidRequestError(
                f"The prompts have more token ids than the limit of {limits.MAX_PROMPT_IDS}. Split the request."
            )

    def _count_values(self, chat: Chat) -> None:
        pending: list[object] = [chat.messages, chat.template_options]
        while pending:
            if isinstance(value := pending.pop(), dict | list):
                self._num_values += len(value)
                pending += value.values() if isinstance(value, dict) else value
            if self._num_values > limits.MAX_CHAT_VALUES:
                raise InvalidRequestError(
                    f"The messages and their tool calls have more JSON values than the limit of "
                    f"{limits.MAX_CHAT_VALUES}. Send fewer."
                )


def _size_of(value: object) -> int:
    try:
        return len(msgspec.msgpack.encode(value))
    except OverflowError as error:
        raise InvalidRequestError(
            "The chat or its tools have an integer over the limit of 64 bits. Write it as a float or a string."
        ) from error
