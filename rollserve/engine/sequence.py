"""A request as the scheduler sees it, and the chunk of it that a step computes."""

from dataclasses import dataclass, field
from typing import Protocol

from rollserve.engine.interface import LoadedAdapter

BLOCK_SIZE = 16  # tokens in a KV block; the native kernels are built around this number


def blocks_for(num_tokens: int) -> int:
    return -(-num_tokens // BLOCK_SIZE)


class Media(Protocol):
    """What scheduling must know of a prompt's images and sounds."""

    def salt(self, start: int, end: int) -> bytes:
        """The digests of those that have tokens at these positions."""

    def chunk_end(self, end: int) -> int:
        """The first position from `end` on at which a chunk may end."""

    def shift(self, position: int) -> int:
        """What to add to a text token's position for RoPE."""


@dataclass(slots=True, eq=False)
class Sequence:
    rid: int
    token_ids: list[int]  # the prompt, then what has been generated; a negative last one is still being drawn
    num_prompt_tokens: int
    next_logits_position: int  # Logits are needed from here on. This is the last token, unless the prompt is scored.
    num_computed: int = 0  # tokens whose keys and values are in `block_table`, or will be after the step under way
    num_cached_tokens: int = 0  # prompt tokens found in the prefix cache
    arrival: int = 0  # its place in the order in which the scheduler was given sequences
    is_paused: bool = False  # Its next token cannot be chosen yet, so steps may leave it out.
    media: Media | None = None
    block_table: list[int] = field(default_factory=list)
    block_keys: list[bytes] = field(default_factory=list)  # a digest of the tokens up to the end of each full block
    adapter: LoadedAdapter | None = None
    cache_salt: str = ""

    @property
    def num_generated(self) -> int:
        return len(self.token_ids) - self.num_prompt_tokens

    @property
    def num_known(self) -> int:
        return len(self.token_ids) - (self.token_ids[-1] < 0)

    @property
    def num_pending(self) -> int:
        return len(self.token_ids) - self.num_computed


@dataclass(slots=True)
class Chunk:
    """Positions `start` to `end` of a sequence. Logits are wanted for the last `num_logits` of them.

    A chunk may end in a draft of the tokens that follow the sequence.
    """

    sequence: Sequence
    start: int
    end: int
    num_logits: int
    draft_ids: tuple[int, ...] = ()

    @property
    def token_ids(self) -> list[int]:
        return [*self.sequence.token_ids[self.start : self.end], *self.draft_ids]

    @property
    def rotary_shift(self) -> int:
        return self.sequence.media.shift(self.start) if self.sequence.media else 0

    @property
    def decodes(self) -> bool:
        """Whether it computes nothing but the newest token, after at least one has been generated."""
        return self.start == len(self.sequence.token_ids) - 1 and self.sequence.num_generated > 0

    def add_draft(self, token_ids: list[int]) -> None:
        self.draft_ids = tuple(token_ids)
        self.end += len(token_ids)
        self.num_logits += len(token_ids)
