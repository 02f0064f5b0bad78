"""Parses entries into a dataclass of typed settings, as its fields describe."""

import dataclasses
import difflib
import functools
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from rollserve.config.entries import Entry, fold
from rollserve.config.kinds import Kind
from rollserve.errors import StartupError

T = TypeVar("T")
S = TypeVar("S", bound="Settings")

_TRAILING_COMMENT = re.compile(r"\s[#!]")


@dataclass(frozen=True)
class Key:
    name: str
    kind: Kind[Any]
    meaning: str
    aliases: tuple[str, ...]
    built_in: bool  # Only built-in handlers read the key, so a custom one may give it any meaning.


def setting(name: str, kind: Kind[Any], default: T, meaning: str, *aliases: str, built_in: bool = False) -> T:
    key = Key(name, kind, meaning, aliases, built_in)
    return dataclasses.field(default_factory=lambda: default, metadata={"key": key})


built_in = functools.partial(setting, built_in=True)


@dataclass(frozen=True, kw_only=True)
class Settings:
    given: dict[str, Entry] = dataclasses.field(default_factory=dict)  # by field: the entry that set it
    extra: tuple[Entry, ...] = ()  # entries for keys that have no field
    notes: tuple[str, ...] = ()  # warnings for the start-up log
    # These two apply only to built-in handlers, since a custom one gets such entries untouched.
    unused: dict[str, str] = dataclasses.field(default_factory=dict)  # by folded key: the warning that it has no effect
    problems: tuple[str, ...] = ()

    @property
    def unused_notes(self) -> tuple[str, ...]:
        return tuple(self.unused.values())

    @property
    def warnings(self) -> tuple[str, ...]:
        return *self.notes, *self.unused_notes

    @classmethod
    def keys(cls) -> dict[str, Key]:
        return {field.name: field.metadata["key"] for field in dataclasses.fields(cls) if field.metadata}

    def refusal(self, field: str, problem: str) -> StartupError:
        return refusal(self.given[field], problem) if field in self.given else StartupError(problem)


def refusal(entry: Entry, problem: str) -> StartupError:
    return StartupError(f"{entry.source}: {entry.shown}: {problem}")


def resolve(cls: type[S], entries: Iterable[Entry], *, inert: Iterable[str], refused: Mapping[str, str] = {}) -> S:
    """Of several entries for one key the first wins, and an empty one counts as absent.

    `inert` keys have no effect, even if they have a field. `refused` maps keys that may only be false to the reason.
    """
    keys = cls.keys()
    inert_keys, reasons = set(map(fold, inert)), {fold(key): reason for key, reason in refused.items()}
    names = ((fold(name), field) for field, key in keys.items() for name in (key.name, *key.aliases))
    fields = {name: field for name, field in names if name not in inert_keys}
    winners: dict[str, Entry] = {}
    values, extra, notes, unused, problems = {}, [], [], {}, []
    for entry in entries:
        folded = fold(entry.key)
        field = fields.get(folded)
        if field and not entry.value:
            continue
        is_public = not keys[field].kind.is_secret if field else folded in inert_keys or folded in reasons
        entry = dataclasses.replace(entry, is_public=is_public)
        winner = winners.setdefault(field or folded, entry)
        if winner is not entry:
            if winner.value != entry.value:
                notes.append(f"{entry.source}: {entry.shown} is overridden by {winner.shown} from {winner.source}")
        elif field:
            try:
                values[field] = parse(entry, keys[field].kind)
            except StartupError as error:
                if not keys[field].built_in:
                    raise
                extra.append(entry)
                problems.append(str(error))
        elif folded in reasons and entry.value.lower() not in ("", "false"):
            raise refusal(entry, reasons[folded])
        else:
            extra.append(entry)
            if folded in inert_keys:
                unused[folded] = f"{entry.source}: {entry.shown} has no effect in rollserve"
            elif folded not in reasons:
                unused[folded] = _unknown(entry, [key.name for key in keys.values()])
    return cls(
        **values,
        given={field: winners[field] for field in values},
        extra=tuple(extra),
        notes=tuple(notes),
        unused=unused,
        problems=tuple(problems),
    )


def parse(entry: Entry, kind: Kind[T]) -> T:
    entry = dataclasses.replace(entry, is_public=not kind.is_secret)
    if not kind.is_free_text and _TRAILING_COMMENT.search(entry.value):
        raise refusal(entry, "a comment must have a line of its own; here it would be part of the value.")
    try:
        return kind.parse(entry.value)
    except ValueError:
        raise refusal(entry, f"expected {kind.accepts}.") from None


def _unknown(entry: Entry, known: list[str]) -> str:
    by_stem = {fold(name).removeprefix("option."): name for name in known}
    nearest = difflib.get_close_matches(fold(entry.key).removeprefix("option."), by_stem, n=1, cutoff=0.7)
    hint = f"; did you mean {by_stem[nearest[0]]}?" if nearest else ""
    return f"{entry.source}: {entry.shown} is not a known setting and is ignored{hint}"
