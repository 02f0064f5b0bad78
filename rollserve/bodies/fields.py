"""Checks the fields of a request's objects, for the dialects and for the pipelines."""

import difflib
import logging
import re
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import msgspec

from rollserve import limits
from rollserve.errors import InvalidRequestError

logger = logging.getLogger(__name__)

T = TypeVar("T")

_MAX_WARNINGS = 100
_warned: set[str] = set()


def check_num_fields(given: Mapping[str, Any], path: str) -> None:
    if len(given) > limits.MAX_FIELDS:
        raise InvalidRequestError(
            f"{path.rstrip('.') or 'The body'} has {len(given)} fields, and the limit is {limits.MAX_FIELDS}. "
            "Leave out the unknown ones."
        )


def convert(value: Any, shape: type[T], *, path: str, spellings: Mapping[str, str] = {}) -> T:
    """Converts leniently, so "true" is a boolean and 50.0 an integer."""
    try:
        return msgspec.convert(value, shape, strict=False)
    except msgspec.ValidationError as error:
        problem, _, where = str(error).replace("`", "").partition(" - at ")
        where = where.removeprefix("key in ").removeprefix("$")
        where = re.sub(r"^\.(\w+)", lambda field: spellings.get(field[1], field[1]), where)
        problem = problem.replace(" | null", "")[:200]  # It may quote the value.
        raise InvalidRequestError(f"{path + where or 'The body'}: {problem[0].lower()}{problem[1:]}.") from error


def warn_unknown(path: str, name: str, known: Iterable[str]) -> None:
    """Logs each name once, with the nearest of the known ones."""
    name = name[:64]
    if path + name not in _warned and len(_warned) < _MAX_WARNINGS:
        _warned.add(path + name)
        nearest = difflib.get_close_matches(name, known, n=1)
        hint = f"; did the client mean {path}{nearest[0]}?" if nearest else ""
        logger.warning("a request has the unknown field %r, which is ignored%s", path + name, hint)
