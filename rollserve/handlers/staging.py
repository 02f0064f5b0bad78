"""Fetches a model's weights and packages."""

import dataclasses
import os
from pathlib import Path

from rollserve.config.specs import located, needs_fetching
from rollserve.handlers.backend import LoadContext
from rollserve.sources.cache import Report
from rollserve.sources.fetch import fetch_folder
from rollserve.sources.requirements import use_requirements


class Staging:
    """The two steps before planning that may take minutes. `rollserve check` overrides them with quick ones."""

    def fetch(self, location: str, report: Report) -> Path:
        return fetch_folder(location, report)

    def install(self, file: Path, model_folder: Path, report: Report) -> None:
        use_requirements(file, model_folder, report)


def with_local_weights(context: LoadContext, staging: Staging) -> LoadContext:
    """Makes option.model_id an absolute folder or file, unless it is a Hub id."""
    model = context.model

    def locate(location: str) -> str:
        places = (Path(model.folder or ".", location), Path(os.path.expanduser(location)))  # noqa: PTH111
        location = next((str(located(place)) for place in places if os.path.exists(place)), location)  # noqa: PTH110
        return str(staging.fetch(location, context.report)) if needs_fetching(location) else location

    if model.settings.model_id:
        model = model.with_settings(model_id=locate(model.settings.model_id))
    return dataclasses.replace(context, model=model, locate=locate)
