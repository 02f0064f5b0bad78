"""Settings as they were written: text, with its source."""

import re
from dataclasses import dataclass

_QUOTE_PAIRS = ('""', "''", "\u201c\u201d", "\u2018\u2019")
_SECRET_KEY = re.compile(r"secret|passw|credential|authorization|token$|(?<!header_)key(_?id)?$|^option\.env$", re.I)
_URL_USER = re.compile(r"(?<=://)[^/@\s]+(?=@)")
_URL_QUERY = re.compile(r"(?<=\?)[^\s,]+")
_HIDDEN = "<hidden>"


@dataclass(frozen=True)
class Entry:
    key: str
    value: str
    source: str  # "/opt/ml/model/serving.properties:3", "OPTION_DTYPE" or "--port"

    @property
    def shown(self) -> str:
        """`key=value` for logs and errors: on one line, and without secrets."""
        value = _HIDDEN if _SECRET_KEY.search(self.key) else hide_url_secrets(self.value)
        return printable(f"{self.key}={value}")


def fold(key: str) -> str:
    """Normalizes a key, so that minWorkers and MIN_WORKERS match."""
    return key.lower().replace("_", "").replace("-", "")


def clean(value: str) -> str:
    """Drops the blanks and quotes that people put around a value."""
    value = value.strip()
    if len(value) >= 2 and value[0] + value[-1] in _QUOTE_PAIRS and value[-1] not in value[1:-1]:
        return value[1:-1]
    return value


def hide_url_secrets(text: str) -> str:
    if "://" not in text:
        return text
    return _URL_QUERY.sub(lambda query: _HIDDEN if "=" in query[0] else query[0], _URL_USER.sub(_HIDDEN, text))


def printable(text: str) -> str:
    """Escapes line breaks and terminal controls, so that text from outside cannot forge a log line."""
    if text.isprintable():
        return text
    return text.translate({ord(c): c if c.isprintable() else c.encode("unicode_escape").decode() for c in set(text)})
