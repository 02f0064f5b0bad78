"""The one way from the bytes of a file or a body to text."""

import codecs
import json
import re

_NOT_CHARSETS = ("idna", "punycode")  # Python has codecs for these, and they take quadratic time.
_SURROGATE = re.compile("[\ud800-\udfff]")  # Some charsets, such as UTF-7, can spell half a character.


def to_text(data: bytes, charset: str | None = None, *, strict: bool = False) -> str:
    """Follows a byte-order mark, or else `charset`, or else reads Unicode. Bytes that do not fit are Windows-1252.

    Raises LookupError for an unknown charset. With `strict`, bytes that do not fit raise UnicodeDecodeError.
    """
    from bs4 import UnicodeDammit  # Imported late, so that a model's requirements can still pin its dependencies.

    encoding = codecs.lookup(charset).name if charset else json.detect_encoding(data)
    if encoding in _NOT_CHARSETS:
        raise LookupError(encoding)
    decoded = UnicodeDammit(data, user_encodings=[encoding, "windows-1252", "latin-1"])
    text = decoded.unicode_markup or ""
    if strict and (len(decoded.tried_encodings) > 1 or (encoding != "utf-8" and _SURROGATE.search(text))):
        raise UnicodeDecodeError(encoding, data, 0, len(data), "invalid bytes")
    return text
