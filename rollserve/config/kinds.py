"""The kinds of value that a setting can take."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar
from urllib.parse import urlsplit

T = TypeVar("T")

CPU = "-1"
_MAX_INTEGER = 2**31 - 1
_PORTS = {"http": 80, "https": 443}


@dataclass(frozen=True)
class Kind(Generic[T]):
    accepts: str
    parse: Callable[[str], T]  # raises ValueError
    is_free_text: bool = False  # If so, " #" in a value is not refused as a comment.
    is_secret: bool = False


@dataclass(frozen=True)
class Address:
    """Where the server listens: a TCP port, or a Unix socket if `path` is set."""

    host: str = "127.0.0.1"
    port: int = 8080
    path: str | None = None
    is_secure: bool = False

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"unix:{self.path}" if self.path else f"{'https' if self.is_secure else 'http'}://{host}:{self.port}"


def _require(condition: object) -> None:
    if not condition:
        raise ValueError


def integer(minimum: int, maximum: int = _MAX_INTEGER) -> Kind[int]:
    def parse(text: str) -> int:
        _require(re.fullmatch(r"[+-]?[0-9]+", text) and minimum <= int(text) <= maximum)
        return int(text)

    return Kind(f"an integer from {minimum} to {maximum}", parse)


def positive(maximum: float = _MAX_INTEGER) -> Kind[float]:
    def parse(text: str) -> float:
        _require(0 < float(text) <= maximum)
        return float(text)

    return Kind("a number above 0" + (f", up to {maximum:g}" if maximum < _MAX_INTEGER else ""), parse)


def fraction() -> Kind[float]:
    def parse(text: str) -> float:
        _require(0 <= float(text) <= 1)
        return float(text)

    return Kind("a number from 0 to 1", parse)


def choice(*names: str, aliases: Mapping[str, str] | None = None) -> Kind[str]:
    known = {name.lower(): name for name in names} | {old.lower(): new for old, new in (aliases or {}).items()}

    def parse(text: str) -> str:
        _require(text.lower() in known)
        return known[text.lower()]

    return Kind("one of " + ", ".join([*names, *(aliases or {})]), parse)


def _boolean(text: str) -> bool:
    _require(text.lower() in ("true", "yes", "on", "1", "false", "no", "off", "0"))
    return text.lower() in ("true", "yes", "on", "1")


def _degree(text: str) -> int:
    return 0 if text.lower() == "max" else integer(1).parse(text)


def _devices(text: str) -> tuple[str, ...]:
    if text == "*":
        return ()
    names = [CPU if name == "cpu" else name.removeprefix("gpu") for name in re.split(r"\s*[;,]\s*", text.lower())]
    _require(all(re.fullmatch(r"-1|(nc)?[0-9]+", name) for name in names))
    return tuple(dict.fromkeys(names))


def _variables(text: str) -> dict[str, str]:
    pairs = [pair.strip().partition("=") for pair in re.split(r",(?=\s*[A-Za-z_]\w*=)", text)]
    _require(all(name.isidentifier() and equals for name, equals, _ in pairs) and "\0" not in text)
    return {name: value for name, _, value in pairs}


def _address(text: str) -> Address:
    if text.startswith("unix:"):
        _require(text != "unix:")
        return Address(path=text.removeprefix("unix:"))
    url = urlsplit(text if "://" in text else f"http://{text}")
    _require(url.scheme in _PORTS and url.hostname and url.path in ("", "/"))
    port = _PORTS[url.scheme] if url.port is None else url.port
    return Address(url.hostname or "", port, is_secure=url.scheme == "https")


def _pattern(text: str) -> str:
    try:
        return re.compile(text).pattern
    except re.error as error:
        raise ValueError from error


def _json_object(text: str) -> dict[str, Any]:
    _require(isinstance(value := json.loads(text), dict))
    return dict(value)


def _header_name(text: str) -> str:
    _require(re.fullmatch(r"[A-Za-z0-9_-]+", text))
    return text


def _header_value(text: str) -> str:
    _require(text.isascii() and text.isprintable())
    return text


TEXT = Kind("text", str)
FREE_TEXT = Kind("text", str, is_free_text=True)
SECRET = Kind("text", str, is_free_text=True, is_secret=True)
BOOLEAN = Kind("true or false", _boolean)
DEGREE = Kind("an integer from 1, or max", _degree)  # "max" parses to 0
DEVICES = Kind("* or a list such as 0;1, where -1 is the CPU", _devices)  # "*" parses to ()
VARIABLES = Kind("a list such as A=1,B=2", _variables, is_free_text=True, is_secret=True)
ADDRESS = Kind("http://HOST:PORT, https://HOST:PORT or unix:PATH", _address)
PATTERN = Kind("a regular expression", _pattern, is_free_text=True)
JSON_OBJECT = Kind("a JSON object", _json_object, is_free_text=True)
HEADER_NAME = Kind("the name of an HTTP header", _header_name)
HEADER_VALUE = Kind("a list with commas, in ASCII", _header_value)
