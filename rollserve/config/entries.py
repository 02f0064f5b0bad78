"""Settings as they were written: text, with its source."""

from dataclasses import dataclass

from rollserve.config.secrets import shown_value

_QUOTE_PAIRS = ('""', "''", "\u201c\u201d", "\u2018\u2019")


@dataclass(frozen=True)
class Entry:
    key: str
    value: str
    source: str  # "/opt/ml/model/serving.properties:3", "OPTION_DTYPE" or "--port"
    is_public: bool = False  # whether the key is known, and its value is no secret

    @property
    def shown_value(self) -> str:
        return printable(shown_value(self.value, is_public=self.is_public))

    @property
    def shown(self) -> str:
        """`key=value` for logs and errors: on one line, and without secrets."""
        return f"{printable(self.key)}={self.shown_value}"


def fold(key: str) -> str:
    """Normalizes a key, so that minWorkers and MIN_WORKERS match."""
    return key.lower().replace("_", "").replace("-", "")


def clean(value: str) -> str:
    """Drops the blanks and quotes that people put around a value."""
    value = value.strip()
    if len(value) >= 2 and value[0] + value[-1] in _QUOTE_PAIRS and value[-1] not in value[1:-1]:
        return value[1:-1]
    return value


def printable(text: str) -> str:
    """Escapes line breaks and terminal controls, so that text from outside cannot forge a log line."""
    if text.isprintable():
        return text
    return text.translate({ord(c): c if c.isprintable() else c.encode("unicode_escape").decode() for c in set(text)})
