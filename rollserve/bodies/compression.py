"""Undoes a request's Content-Encoding as its body arrives."""

import zlib
from collections.abc import Iterator

from rollserve.errors import InvalidRequestError, UnsupportedMediaTypeError

_PIECE_BYTES = 1 << 20
_SLICE_BYTES = 1 << 14
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_BARE_DEFLATE = -zlib.MAX_WBITS


class Decompressor:
    """It takes several gzip members in a row, as `cat` makes them, and deflate with or without its zlib header."""

    def __init__(self, encoding: str) -> None:
        self._encoding = encoding
        self._stream: zlib._Decompress | None = None  # of the member that has begun and not ended

    @classmethod
    def for_header(cls, header: str | None) -> "Decompressor | None":
        """Returns None if the body is not compressed. Some clients put a charset in this header."""
        named = [name.strip() for name in (header or "").lower().split(",")]
        codings = [name for name in named if name in ("gzip", "x-gzip", "deflate", "br", "zstd", "compress")]
        if codings not in ([], ["gzip"], ["x-gzip"], ["deflate"]):
            raise UnsupportedMediaTypeError(
                f"Content-Encoding {', '.join(codings[:3])} is not supported. Send gzip, deflate or a plain body."
            )
        return cls(codings[0]) if codings else None

    def feed(self, data: bytes) -> Iterator[bytes]:
        """Yields pieces of bounded size, so that the caller can stop at its limit."""
        for start in range(0, len(data), _SLICE_BYTES):  # zlib copies all of the input that follows a member's end.
            rest = data[start : start + _SLICE_BYTES]
            while True:
                if self._stream is None:
                    is_bare = self._encoding == "deflate" and rest[0] & 0x0F != zlib.DEFLATED
                    self._stream = zlib.decompressobj(_BARE_DEFLATE if is_bare else _GZIP_OR_ZLIB)
                try:
                    piece = self._stream.decompress(rest, _PIECE_BYTES)
                except zlib.error as error:
                    raise InvalidRequestError(
                        f"The body does not match its Content-Encoding, {self._encoding}. Compress it again."
                    ) from error
                yield piece
                has_ended = self._stream.eof
                rest = self._stream.unused_data if has_ended else self._stream.unconsumed_tail
                if has_ended:
                    self._stream = None
                if not rest and (has_ended or len(piece) < _PIECE_BYTES):
                    break

    def finish(self) -> None:
        if self._stream is not None:
            raise InvalidRequestError(
                f"The body ends in the middle of its Content-Encoding, {self._encoding}. Send all of it."
            )
