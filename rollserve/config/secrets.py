"""Decides what may be shown of a setting, a location or a message. Whatever is not known to be harmless is hidden."""

import os
import re

HIDDEN = "<hidden>"

_TOKEN_VARIABLES = ("HF_TOKEN", "HF_API_TOKEN", "HUGGING_FACE_HUB_TOKEN", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN")
_TOKEN = re.compile(r"[\w+/=.-]{8,}")
_NEXT_LOCATION = re.compile(r"(?<![,\s])([,\s]++)(?=[^,\s]{0,200}://)")
_AFTER_SCHEME = re.compile(r"(?<=://)[^\s\"<]+")
_LONE_QUERY = re.compile(r"(?<=\?)[\w%.-]{1,100}=[^\s\"]*")  # Libraries often quote a URL without its scheme and host.


def shown_value(value: str, *, is_public: bool) -> str:
    """A public setting is one whose meaning we know. Of any other, only a value of true or false is shown."""
    if not is_public:
        return value if value.lower() in ("", "true", "false") else HIDDEN
    return "".join(map(shown_location, _NEXT_LOCATION.split(value)))


def shown_location(location: str) -> str:
    """Of a URL, only the scheme, the host and the path are shown."""
    scheme, separator, rest = location.partition("://")
    return scheme + separator + _host_and_path(rest) if separator else _LONE_QUERY.sub(HIDDEN, location)


def hide_secrets_in(text: str) -> str:
    """For text that we did not write, such as a library's error or a handler's output."""
    for token in (token for name in _TOKEN_VARIABLES for token in _TOKEN.findall(os.environ.get(name, ""))):
        text = text.replace(token, HIDDEN)
    return _LONE_QUERY.sub(HIDDEN, _AFTER_SCHEME.sub(lambda rest: _host_and_path(rest[0]), text))


def _host_and_path(rest: str) -> str:
    authority = re.split(r"[/?#]", rest, maxsplit=1)[0]
    tail = rest[len(authority) :]
    if ":" in authority and "@" in tail:  # A password may have one of those three marks in it.
        return HIDDEN
    path, mark, query = tail.partition("?")
    path, hash_mark, fragment = path.partition("#")
    ending = f"#{HIDDEN}" if "=" in fragment else hash_mark + fragment + mark + (query and HIDDEN)
    return (f"{HIDDEN}@" if "@" in authority else "") + authority.rpartition("@")[2] + path + ending
