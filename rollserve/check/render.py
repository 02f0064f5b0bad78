"""A report, for a person or for a pipeline."""

import json
import textwrap
from collections.abc import Iterator

import msgspec

from rollserve.check.findings import Level, Report, Section
from rollserve.config.effective import DEFAULT

_WIDTH = 120
_TOPIC_WIDTH = 12
_MARKS: dict[Level, str] = {"ok": "ok", "warning": "warning", "unchecked": "unchecked", "blocker": "BLOCKER"}


def as_json(report: Report) -> str:
    document = {
        "ok": not report.count("blocker"),
        "complete": not report.count("unchecked"),
        "server": _fields(report.server),
        "models": [{"name": model.name, **_fields(model)} for model in report.models],
    }
    return json.dumps(msgspec.to_builtins(document), indent=2)


def as_text(report: Report) -> str:
    sections = [("server", report.server), *((f"model {model.name}", model) for model in report.models)]
    return "\n\n".join([*("\n".join([title, *_lines(section)]) for title, section in sections), _verdict(report)])


def _fields(section: Section) -> dict[str, object]:
    findings = [{"level": each.level, "topic": each.topic, "message": each.message} for each in section.findings]
    return {"settings": section.settings, "findings": findings}


def _lines(section: Section) -> Iterator[str]:
    given = [setting for setting in section.settings if setting.source != DEFAULT]
    yield from (f"  {setting.key}={setting.value}  ({setting.source})" for setting in given)
    if defaults := [f"{each.key}={each.value}" for each in section.settings if each.source == DEFAULT and each.value]:
        yield _wrapped("  defaults: ", " ".join(defaults))
    for finding in section.findings:
        yield _wrapped(f"  {_MARKS[finding.level]:<10}{finding.topic:<{_TOPIC_WIDTH}}", finding.message)


def _wrapped(head: str, text: str) -> str:
    return textwrap.TextWrapper(_WIDTH, head, " " * len(head), break_long_words=False, break_on_hyphens=False).fill(
        text
    )


def _verdict(report: Report) -> str:
    if count := report.count("blocker"):
        return f"It will not start: {count} {'blockers' if count > 1 else 'blocker'}."
    return (
        "No blocker was found, but not everything was checked."
        if report.count("unchecked")
        else "No blocker was found."
    )
