"""Gets a prompt's images or sounds ready on other threads, taking turns with the engine."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from typing import Any

from rollserve import limits
from rollserve.config.model import ModelSettings
from rollserve.errors import InvalidRequestError
from rollserve.handlers.backend import MediaPrompt, MediaReader
from rollserve.protocol import Generation, Media
from rollserve.sources.media import fetch_media
from rollserve.worker.text.prompts import Prompts

_TURN_S = 0.1
_MERGED_TOKENS = 2  # An item's first and last tokens may merge with the text around them.
_NAMES = {"image": "images", "audio": "sounds"}


class MediaIntake:
    """An encoder and the engine both use every core, and slow each other badly if they run at once.

    So an encoder pauses about every tenth of a second, for one step of the engine.
    """

    def __init__(self, reader: MediaReader | None, settings: ModelSettings, prompts: Prompts) -> None:
        self._reader, self._settings, self._prompts = reader, settings, prompts
        self._one_prompt = threading.Lock()  # This bounds the memory of decoded files.
        self._cores, self._next_in_line = threading.Lock(), threading.Lock()
        self._turn_began = 0.0

    @contextmanager
    def turn(self) -> Iterator[None]:
        self._take_turn()
        try:
            yield
        finally:
            self._cores.release()

    def check(self, media: list[Media]) -> None:
        """This comes before the chat template, which would fail on a part that its model does not take."""
        for kind, count in Counter(each.kind for each in media).items():
            if count > (most := self._settings.media_limit(kind)):
                raise InvalidRequestError(
                    f"The prompt has {count} {_NAMES[kind]}, and option.limit_mm_per_prompt allows {most}. Send fewer."
                )
            if not (self._reader and self._reader.kind == kind):
                raise InvalidRequestError(
                    f"This model is not served for {_NAMES[kind]}. Send only text. If it has an encoder for them, "
                    "`rollserve check` says why that is not used."
                )

    def count(self, text: str, media: list[Media]) -> int:
        """The number of a prompt's tokens, which may exceed the window."""
        reader = self._reader_for(text, media)
        files = self._fetch(media)
        with self._one_prompt:
            return self._prompts.count(_expanded(text, reader.placeholder, [item.text for item in reader.read(files)]))

    def encode(
        self, text: str, media: list[Media], generation: Generation, is_wanted: Callable[[], bool]
    ) -> tuple[list[int], Any]:
        """Returns the prompt's tokens, and its media for the engine. Raises CancelledError once it is not wanted."""

        def pause() -> None:
            if time.monotonic() - self._turn_began > _TURN_S:
                self._cores.release()
                self._take_turn()
                if not is_wanted():
                    raise CancelledError

        reader = self._reader_for(text, media)
        num_tokens, items = self._prompts.count(text) - len(media), []
        files = self._fetch(media)
        with self._one_prompt:
            for item in reader.read(files):
                if not is_wanted():
                    raise CancelledError
                items.append(item)
                num_tokens += self._prompts.count(item.text) - _MERGED_TOKENS
                if len(items) < len(files):
                    self._prompts.check_at_least(num_tokens)
            expanded = _expanded(text, reader.placeholder, [item.text for item in items])
            token_ids = self._prompts.token_ids(expanded, generation)
            with self.turn():
                return token_ids, reader.encode(MediaPrompt(text, token_ids, items), pause)

    def _take_turn(self) -> None:
        with self._next_in_line:  # Whoever has just had a turn waits here for the other.
            self._cores.acquire()
        self._turn_began = time.monotonic()

    def _reader_for(self, text: str, media: list[Media]) -> MediaReader:
        assert self._reader
        if (num_places := text.count(self._reader.placeholder)) != len(media):
            raise InvalidRequestError(
                f"The prompt has {num_places} places for {len(media)} {_NAMES[self._reader.kind]}. Send each in a "
                f"user's message, and leave the placeholder {self._reader.placeholder} out of the text."
            )
        return self._reader

    def _fetch(self, media: list[Media]) -> list[bytes]:
        files, room, deadline = [], limits.MAX_FETCHED_MEDIA_BYTES, time.monotonic() + limits.MAX_MEDIA_FETCH_S
        for each in media:
            left_s = max(deadline - time.monotonic(), 0.001)
            files.append(
                fetch_media(each.url, self._settings.media_hosts or (), room, left_s) if each.url else each.data
            )
            room -= len(files[-1]) if each.url else 0
        return files


def _expanded(text: str, placeholder: str, replacements: list[str]) -> str:
    pieces = zip(text.split(placeholder), [*replacements, ""], strict=True)
    return "".join(before + replacement for before, replacement in pieces)
