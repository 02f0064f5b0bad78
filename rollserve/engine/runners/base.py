"""What the engine asks of a runner."""

from abc import ABC, abstractmethod
from typing import ClassVar

from rollserve.engine.sampler import Draw, Drawn, Floats
from rollserve.engine.sequence import Chunk, Sequence


class UnsupportedModelError(Exception):
    """This runner cannot compute this model exactly; the message says why, and the next runner is tried."""


class Runner(ABC):
    name: ClassVar[str]
    # A paged runner keeps keys and values in the scheduler's blocks, so it can split prompts and share prefixes.
    # For any other, blocks only account for memory.
    paged: ClassVar[bool] = True

    description: str  # for the start-up log
    vocab_size: int
    bytes_per_token: int  # of keys and values
    default_prefill_tokens: int  # a step's worth: enough to be efficient, few enough not to stall running streams
    busy_prefill_tokens: ClassVar[int | None] = None  # fewer for while streams run, if fewer are efficient too

    @abstractmethod
    def allocate(self, num_blocks: int) -> None:
        """Reserves the KV cache, without touching it where the device allows."""

    @abstractmethod
    def forward(self, chunks: list[Chunk]) -> Floats:
        """Computes the chunks and returns the logits they want, in order, valid until the next call.

        A chunk may attend to blocks that an earlier chunk of the same call fills.
        """

    def release(self, sequence: Sequence) -> None:  # noqa: B027
        """Forgets whatever is kept for a sequence outside its blocks."""


class DeviceRunner(Runner):
    """A runner on a device with its own memory. It chooses tokens there, so that logits need not cross to the host."""

    @abstractmethod
    def room_for_cache(self, utilization: float, share: float) -> int:
        """The bytes left for keys and values if a device may be `utilization` full, and `share` of the rest is ours."""

    @abstractmethod
    def forward_and_draw(self, chunks: list[Chunk], draws: list[Draw | None]) -> list[Drawn | Floats]:
        """Computes the chunks. One that has a draw wants one row of logits, and gets a token; the rest get logits."""
