"""The counts and examples of a replay, for a person or for a pipeline."""

import json
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from typing import Any

from rollserve.config.entries import printable
from rollserve.replay.captures import Damaged
from rollserve.replay.comparing import Difference

_MAX_FIELDS = 200  # A reply's keys may be data, and then every request brings new ones.
_MAX_DAMAGED = 100
_OTHER_FIELDS = "(other fields)"
_SHOWN = 100  # characters of a value
_CONTEXT = 30  # of those, before two texts part


@dataclass
class Counts:
    matched: int = 0
    differed: int = 0


@dataclass
class Group:
    field: str
    count: int  # of requests
    example: str
    expected: Any
    actual: Any


class Report:
    def __init__(self) -> None:
        self.exact, self.sampled = Counts(), Counts()
        self.num_damaged = 0
        self.num_failed_on_both = 0  # They may match, but they prove little.
        self.was_interrupted = False
        self.seconds: dict[str, array[float]] = defaultdict(lambda: array("f"))  # of each reply, by server
        self._damaged: list[Damaged] = []
        self._groups: dict[str, Group] = {}

    @property
    def num_differed(self) -> int:
        return self.exact.differed + self.sampled.differed

    @property
    def num_compared(self) -> int:
        return self.exact.matched + self.sampled.matched + self.num_differed

    @property
    def is_ok(self) -> bool:
        return not (self.num_differed or self.num_damaged or self.was_interrupted)

    def add(self, name: str, differences: Iterable[Difference], *, is_sampled: bool = False) -> None:
        fields = set()
        for field, expected, actual in differences:
            if field not in self._groups and len(self._groups) >= _MAX_FIELDS:
                field = _OTHER_FIELDS
            if field not in self._groups:
                self._groups[field] = Group(field, 0, name, *_excerpts(expected, actual))
            fields.add(field)
        for field in fields:
            self._groups[field].count += 1
        counts = self.sampled if is_sampled else self.exact
        counts.differed += bool(fields)
        counts.matched += not fields

    def add_damaged(self, line: Damaged) -> None:
        self.num_damaged += 1
        if len(self._damaged) < _MAX_DAMAGED:
            self._damaged.append(line)

    def as_json(self) -> str:
        document = {
            "ok": self.is_ok,
            "exact": asdict(self.exact),
            "sampled": asdict(self.sampled),
            "failed_on_both": self.num_failed_on_both,
            "differences": list(map(asdict, self._largest_groups())),
            "damaged": {"count": self.num_damaged, "lines": list(map(asdict, self._damaged))},
            "latency_ms": self._latencies(),
        }
        return json.dumps(document, indent=2)

    def as_text(self) -> str:
        return "\n".join(map(printable, self._lines()))

    def _lines(self) -> Iterator[str]:
        for group in self._largest_groups():
            yield f"{group.field} differs in {group.count} of {self.num_compared}, such as {group.example}"
            yield f"  expected  {group.expected}"
            yield f"  actual    {group.actual}"
            yield ""
        for line in self._damaged:
            yield f"{line.place} was skipped: {line.problem}"
        for server, times in self._latencies().items():
            yield f"{server} answered in {times['p50']} ms at the median, and {times['p99']} ms at p99"
        yield f"Compared in full: {self.exact.matched} matched, {self.exact.differed} differed."
        if self.sampled != Counts():
            yield f"Sampled, so compared by shape: {self.sampled.matched} matched, {self.sampled.differed} differed."
        if self.num_failed_on_both:
            yield f"Both servers answered {self.num_failed_on_both} of these with an error. Check the URLs and -H."
        if self.num_damaged:
            yield f"Lines skipped: {self.num_damaged}."

    def _largest_groups(self) -> list[Group]:
        return sorted(self._groups.values(), key=lambda group: -group.count)

    def _latencies(self) -> dict[str, dict[str, float]]:
        ordered = {server: sorted(seconds) for server, seconds in self.seconds.items()}
        return {
            server: {f"p{share}": round(1000 * seconds[len(seconds) * share // 100], 1) for share in (50, 99)}
            for server, seconds in ordered.items()
        }


def _excerpts(expected: Any, actual: Any) -> list[str]:
    """Long values are shown around the first place at which they part."""
    texts = [json.dumps(value, ensure_ascii=False, default=repr) for value in (expected, actual)]
    pairs = enumerate(zip(*texts, strict=False))
    parting = next((index for index, (one, other) in pairs if one != other), min(map(len, texts)))
    start = max(0, parting - _CONTEXT) if max(map(len, texts)) > _SHOWN else 0
    return ["…" * bool(start) + text[start : start + _SHOWN] + "…" * (len(text) > start + _SHOWN) for text in texts]
