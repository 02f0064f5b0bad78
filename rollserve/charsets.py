"""The one way from the bytes of a file or a body to text."""

import codecs
import json

_NOT_CHARSETS = ("idna", "punycode")  # Python has codecs for these, and they take quadratic time.


def to_text(data: bytes, charset: str | None = None, *, strict: bool = False) -> str:
    """Reads `charset`, or else Unicode. Bytes that do not fit are read as Windows-1252, or with `strict` are refused.

    Raises LookupError for an unknown charset, and UnicodeError for refused bytes.
    """
    encoding = charset or json.detect_encoding(data)
    if codecs.lookup(encoding).name in _NOT_CHARSETS:
        raise LookupError(encoding)
    if strict or not data:  # UnicodeDammit takes an empty text for a failure.
        text = data.decode(encoding).removeprefix("\ufeff")
        if encoding != "utf-8":
            text.encode()  # Some charsets, such as UTF-7, can spell half a character.
        return text
    from bs4 import UnicodeDammit  # Imported late, so that a model's requirements can still pin its dependencies.

    return UnicodeDammit(data, user_encodings=[encoding, "windows-1252", "latin-1"]).unicode_markup or ""
