"""The interface of a model runner."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

from rollserve.engine.adapters.layers import BaseLayers
from rollserve.engine.adapters.lora import Lora
from rollserve.engine.sampler import Draw, Drawn, Floats
from rollserve.engine.sequence import Chunk, Sequence
from rollserve.engine.weights.tensor import Array


class UnsupportedModelError(Exception):
    """This runner cannot compute this model exactly; the message says why, and the next runner is tried."""


class AdapterPacking(NamedTuple):
    layers: BaseLayers
    # Takes an adapter that fits those layers, and a function that rounds its matrices. Returns the runner's own form of
    # it, and its size in bytes. Any thread may call it.
    pack: Callable[[Lora, Callable[[Array], Array]], tuple[Any, int]]


class Runner(ABC):
    name: ClassVar[str]
    # A paged runner keeps keys and values in the scheduler's blocks, so it can split prompts and share prefixes.
    # For other runners, blocks only account for memory.
    paged: ClassVar[bool] = True

    description: str  # for the start-up log
    vocab_size: int
    bytes_per_token: int  # of keys and values
    # A step's prefill must be large enough to be efficient, and small enough not to stall running streams.
    default_prefill_tokens: int
    busy_prefill_tokens: int | None = None  # a smaller budget for while streams run, if it is efficient too

    @abstractmethod
    def allocate(self, num_blocks: int) -> None:
        """Reserves the KV cache, without touching it where the device allows."""

    @abstractmethod
    def forward(self, chunks: list[Chunk]) -> Floats:
        """Computes the chunks and returns the logits they want, in order, valid until the next call.

        A chunk may attend to blocks that an earlier chunk of the same call fills.
        """

    def prepare_for_adapters(self) -> AdapterPacking:
        """From now on, a chunk's sequence may have an adapter."""
        raise NotImplementedError

    def release(self, sequence: Sequence) -> None:  # noqa: B027
        """Forgets whatever is kept for a sequence outside its blocks."""


class DeviceRunner(Runner):
    """A runner on a device with its own memory, which works through a queue while the host goes on.

    It chooses tokens there, so that logits need not cross to the host.
    """

    @property
    @abstractmethod
    def can_draw(self) -> bool:
        """Whether `draw` works. Otherwise the host samples from the logits."""

    @abstractmethod
    def room_for_cache(self, utilization: float, share: float) -> int:
        """Returns the cache's size in bytes: this worker's `share` of what is free up to `utilization`."""

    @abstractmethod
    def start(self, chunks: list[Chunk]) -> None:
        """Queues a step. A negative token is a placeholder: an index into the last draws, counted from their end."""

    @abstractmethod
    def draw(self, rows: list[int], draws: list[Draw]) -> Callable[[], list[Drawn]]:
        """Queues draws from these ascending rows of the last step's logits. The function returned waits for them."""

    @abstractmethod
    def read_logits(self, rows: slice) -> Floats:
        """Waits for the last step."""

    def forward(self, chunks: list[Chunk]) -> Floats:
        self.start(chunks)
        return self.read_logits(slice(sum(chunk.num_logits for chunk in chunks)))
