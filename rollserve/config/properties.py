"""Reads Java properties files, however an editor saved them."""

import re
from pathlib import Path

from rollserve.charsets import to_text
from rollserve.config.entries import Entry, clean
from rollserve.errors import StartupError

_MAX_BYTES = 1 << 20
_LINE_BREAK = re.compile(r"\r\n?|\n")
_WIDE_SPACES = re.compile("[\u00a0\u2000-\u200b\u202f\u3000\ufeff]")
_LINE_START = re.compile(r"^[^=:\n]*[=:]?", re.MULTILINE)


def read_properties(path: Path) -> list[Entry]:
    """The file's entries, last line first, since the last duplicate wins."""
    import javaproperties  # It brings XML and HTTP modules, which a model without such a file need not wait for.

    # Text copied from a web page may have special spaces around a key. Concatenated files may have a BOM before one.
    text = _LINE_START.sub(lambda start: _WIDE_SPACES.sub(" ", start[0]), _LINE_BREAK.sub("\n", _read_text(path)))
    entries, line = [], 1
    try:
        for element in javaproperties.parse(text):
            if isinstance(element, javaproperties.KeyValue):
                entries.append(Entry(element.key, clean(element.value), f"{path}:{line}"))
            line += element.source.count("\n")
    except javaproperties.InvalidUEscapeError as error:
        raise StartupError(
            rf"{path}:{line}: \u must be followed by four hexadecimal digits. Write a plain backslash as \\."
        ) from error
    return entries[::-1]


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from error
    if len(data) > _MAX_BYTES:
        raise StartupError(f"{path} is larger than 1 MB, so it cannot be a properties file. Check the path.")
    text = to_text(data, "utf-8")
    if "\0" in text:
        line = len(_LINE_BREAK.findall(text, 0, text.index("\0"))) + 1
        raise StartupError(
            f"{path}:{line}: this is not text, or is UTF-16 without a byte-order mark. Save the file as UTF-8."
        )
    return text
