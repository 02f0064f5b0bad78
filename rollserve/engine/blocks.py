"""Allocates KV blocks to sequences, and caches prefixes for other requests to share."""

from array import array
from collections import OrderedDict
from collections.abc import Iterable
from hashlib import blake2b

from rollserve.engine.sequence import BLOCK_SIZE, Sequence, blocks_for


class BlockPool:
    """Hands out blocks so that as little memory as possible is ever touched.

    A block is *held* by sequences, *idle* (not held, but keeping a prefix), *empty*, or has never been used. Empty
    blocks go first. New ones are touched only while fewer than `max_idle_blocks` are idle, which bounds the memory
    that the prefix cache adds to what running requests need.
    """

    def __init__(self, num_blocks: int, max_idle_blocks: int, *, share_prefixes: bool = True) -> None:
        self.num_blocks = num_blocks
        self.num_touched = 0
        self._max_idle_blocks = max_idle_blocks
        self._share_prefixes = share_prefixes
        self._holders: dict[int, int] = {}  # held block -> how many sequences hold it
        self._empty: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._block_by_key: dict[bytes, int] = {}
        self._key_by_block: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return self.num_blocks - len(self._holders)

    def num_uncomputed(self, sequence: Sequence) -> int:
        """Returns how many of a sequence's tokens are neither computed nor, if it has not begun, in the cache."""
        return sequence.num_pending - (0 if sequence.block_table else len(self._cached_prefix(sequence)) * BLOCK_SIZE)

    def is_next_block_due(self, sequence: Sequence, running: Iterable[Sequence]) -> bool:
        """Says whether a running prompt has yet to compute the first block that the cache lacks for `sequence`."""
        index = len(self._cached_prefix(sequence))
        end = (index + 1) * BLOCK_SIZE
        if not self._share_prefixes or end > sequence.next_logits_position:
            return False
        rivals = (other for other in running if other.num_computed < end <= other.num_known)
        return any(_block_key(other, index) == _block_key(sequence, index) for other in rivals)

    def admit(self, sequence: Sequence, num_spare: int) -> bool:
        """Gives a sequence blocks for all its tokens, shared where possible, if that leaves `num_spare` free."""
        shared = self._cached_prefix(sequence)
        num_needed = blocks_for(len(sequence.token_ids)) - sum(block in self._holders for block in shared)
        if num_needed + num_spare > self.num_free:
            return False
        for block in shared:
            self._idle.pop(block, None)
            self._holders[block] = self._holders.get(block, 0) + 1
        sequence.block_table = shared
        sequence.num_computed = len(shared) * BLOCK_SIZE
        return self.grow(sequence)

    def grow(self, sequence: Sequence, num_draft_tokens: int = 0, num_spare: int = 0) -> bool:
        """Extends a sequence's table to cover its tokens and a draft, if that leaves `num_spare` blocks free."""
        num_missing = blocks_for(len(sequence.token_ids) + num_draft_tokens) - len(sequence.block_table)
        if num_missing > 0 and num_missing + num_spare > self.num_free:
            return False
        for _ in range(num_missing):
            block = self._take()
            self._holders[block] = 1
            sequence.block_table.append(block)
        return True

    def publish(self, sequence: Sequence, start: int, end: int) -> None:
        """Offers the blocks that positions `start` to `end` complete to other sequences."""
        if not self._share_prefixes:
            return
        for index in range(start // BLOCK_SIZE, min(end, sequence.num_known) // BLOCK_SIZE):
            key, block = _block_key(sequence, index), sequence.block_table[index]
            if self._block_by_key.setdefault(key, block) == block:
                self._key_by_block[block] = key

    def release(self, sequence: Sequence) -> None:
        for block in reversed(sequence.block_table):  # A prefix is then evicted from its end.
            self._holders[block] -= 1
            if self._holders[block] == 0:
                del self._holders[block]
                if block in self._key_by_block:
                    self._idle[block] = None
                else:
                    self._empty.append(block)
        sequence.block_table = []
        sequence.num_computed = 0

    def _cached_prefix(self, sequence: Sequence) -> list[int]:
        blocks = []
        for index in range(sequence.next_logits_position // BLOCK_SIZE):
            block = self._block_by_key.get(_block_key(sequence, index))
            if block is None:
                break
            blocks.append(block)
        return blocks

    def _take(self) -> int:
        if self._empty:
            return self._empty.pop()
        if self.num_touched < self.num_blocks and len(self._idle) <= self._max_idle_blocks:
            self.num_touched += 1
            return self.num_touched - 1
        block, _ = self._idle.popitem(last=False)
        del self._block_by_key[self._key_by_block.pop(block)]
        return block


def _block_key(sequence: Sequence, index: int) -> bytes:
    """The digest is cryptographic, since a collision would leak one user's context to another."""
    keys = sequence.block_keys
    while len(keys) <= index:
        start, end = len(keys) * BLOCK_SIZE, (len(keys) + 1) * BLOCK_SIZE
        tokens = array("I", sequence.token_ids[start:end]).tobytes()
        media = sequence.media.salt(start, end) if sequence.media else b""
        keys.append(_digest((keys[-1] if keys else _root_key(sequence)) + tokens + media))
    return keys[index]


def _root_key(sequence: Sequence) -> bytes:
    """Covers all that must be equal, besides the tokens, for two sequences to share blocks."""
    origin = sequence.adapter and sequence.adapter.id, sequence.cache_salt
    return _digest(ascii(origin).encode(), person=b"root")


def _digest(data: bytes, person: bytes = b"") -> bytes:
    return blake2b(data, digest_size=32, person=person).digest()
