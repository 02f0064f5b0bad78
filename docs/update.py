"""Rewrites the tables of configuration.md from the typed settings: python docs/update.py"""

import re
from pathlib import Path

from rollserve.config import environment
from rollserve.config.model import ModelSettings
from rollserve.config.schema import Settings
from rollserve.config.server import ServerSettings
from rollserve.config.tabular import TabularSettings
from rollserve.config.tasks import TaskSettings
from rollserve.config.vendors import VendorSettings

PAGE = Path(__file__).with_name("configuration.md")


def updated(page: str) -> str:
    tables = {
        "model keys": _keys(ModelSettings(), without=(TabularSettings, TaskSettings, VendorSettings)),
        "task keys": _keys(TaskSettings()),
        "tabular keys": _keys(TabularSettings()),
        "vendor keys": _keys(VendorSettings()),
        "server keys": _keys(ServerSettings()),
        "sagemaker variables": _variables(environment.SAGEMAKER_MODEL),
        "fallback variables": _variables(environment.MODEL_FALLBACKS),
        "built-in variables": _variables(environment.BUILT_IN_FALLBACKS),
    }
    for name, table in tables.items():
        page = re.sub(rf"(<!-- {name} -->\n)(\|.*\n)*", lambda match, table=table: match[1] + table, page)
    return page


def _keys(defaults: Settings, without: tuple[type[Settings], ...] = ()) -> str:
    rows = ["| Key | Default | Accepts | Meaning |", "|---|---|---|---|"]
    for field, key in defaults.keys().items():
        if any(field in group.keys() for group in without):  # noqa: SIM118
            continue
        names = ", ".join(f"`{name}`" for name in (key.name, *key.aliases))
        accepts = key.kind.accepts.removesuffix(f" to {2**31 - 1}")
        rows.append(f"| {names} | {_shown(getattr(defaults, field))} | {accepts} | {key.meaning} |")
    return "\n".join(rows) + "\n"


def _variables(pairs: tuple[tuple[str, str], ...]) -> str:
    keys = {name: ", ".join(f"`{key}`" for other, key in pairs if other == name) for name, _ in pairs}
    return "| Variable | Sets |\n|---|---|\n" + "".join(f"| `{name}` | {sets} |\n" for name, sets in keys.items())


def _shown(value: object) -> str:
    if value is None or value == ():
        return ""
    text = f"{value:g}" if isinstance(value, float) else str(value)
    return f"`{text.lower() if isinstance(value, bool) else text}`"


if __name__ == "__main__":
    PAGE.write_text(updated(PAGE.read_text()))
