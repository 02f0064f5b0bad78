"""How GGUF files are named, and which of several a location means."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import PurePosixPath

from rollserve.errors import StartupError

_DEFAULT_TYPE = "Q4_K_M"  # as in llama.cpp
_ON_HUB = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::([\w.-]+)|/((?:\w[^/]*/)*\w[^/]*\.gguf))", re.ASCII | re.IGNORECASE)
_SHARD = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def is_model_file(name: str) -> bool:
    """An mmproj file holds a vision encoder, and an imatrix file holds statistics for quantizing."""
    own = PurePosixPath(name).name.lower()
    return is_gguf(own) and not own.startswith(".") and "mmproj" not in own and not own.endswith("imatrix.gguf")


def on_hub(location: str) -> tuple[str, str] | None:
    """Splits org/name:Q4_K_M or org/name/file.gguf into the Hub id and the choice."""
    match = _ON_HUB.fullmatch(location)
    return (match[1], match[2] or match[3]) if match else None


def choose_files(names: Iterable[str], choice: str | None, where: str) -> list[str]:
    """One model's file, or its shards in order. `choice` is a file's name or a type such as Q8_0."""
    models: defaultdict[str, list[str]] = defaultdict(list)
    for name in sorted(name for name in names if name == choice or is_model_file(name)):
        models[_SHARD.sub("", name)].append(name)
    if choice and is_gguf(choice):
        found = [model for model, files in models.items() if choice in files]
    else:
        tag = re.compile(rf"(?<![a-z\d]){re.escape(choice or _DEFAULT_TYPE)}(?!\w)", re.IGNORECASE)
        found = list(models) if len(models) == 1 and not choice else list(filter(tag.search, models))
    if len(found) != 1:
        problem = f"no GGUF file for {choice}" if choice and not found else "several GGUF files"
        listed = ", ".join(models[model][0] for model in found or models) or "none"
        raise StartupError(
            f"{where} has {problem}. Name one in option.model_id, as a path, as org/name/FILE or as org/name:TYPE. "
            f"These are there: {listed}."
        )
    return _all_shards(choice if choice and is_gguf(choice) else models[found[0]][0], models[found[0]], where)


def _all_shards(name: str, present: list[str], where: str) -> list[str]:
    if not (shard := _SHARD.search(name)):
        return [name]
    files = [_SHARD.sub(f"-{index + 1:05}-of-{shard[1]}", name) for index in range(max(1, int(shard[1])))]
    if missing := sorted({*files} - {*present}):
        raise StartupError(f"{where} lacks {missing[0]}, one of {len(files)} shards. Fetch it too.")
    return files
