"""Each effective setting, and where it came from."""

import msgspec

from rollserve.config.entries import Entry, printable
from rollserve.config.schema import Settings

DEFAULT = "default"


class Setting(msgspec.Struct, frozen=True):
    key: str
    value: str | None
    source: str


def effective_settings(settings: Settings) -> list[Setting]:
    """Lists the given settings as written, without secrets, and then the defaults of the rest."""
    defaults = [
        Setting(key.name, _as_written(getattr(settings, field)), DEFAULT)
        for field, key in settings.keys().items()
        if field not in settings.given
    ]
    return [*map(_given, (*settings.given.values(), *settings.extra)), *defaults]


def _given(entry: Entry) -> Setting:
    return Setting(printable(entry.key), entry.shown_value, printable(entry.source))


def _as_written(value: object) -> str | None:
    if value is None or value == ():
        return None
    return f"{value:g}" if isinstance(value, float) else str(value).lower() if isinstance(value, bool) else str(value)
