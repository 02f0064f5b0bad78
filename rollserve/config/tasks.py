"""The settings that say which task a model does, and how an embedding or ranking model answers."""

from dataclasses import dataclass

from rollserve.config.kinds import BOOLEAN, TEXT, choice
from rollserve.config.schema import Settings, built_in, setting

_ENGINE = choice("Python", aliases={"MPI": "Python", "DeepSpeed": "Python"})


@dataclass(frozen=True, kw_only=True)
class TaskSettings(Settings):
    engine: str = setting("engine", _ENGINE, "Python", "All values mean Python; JVM engines are not served")
    task: str | None = built_in("option.task", TEXT, None, "The task (default: from the architecture)")
    normalize: bool = built_in("normalize", BOOLEAN, True, "Scale embeddings to length 1", "option.normalize")
    reranking: bool = built_in("reranking", BOOLEAN, False, "Same as `option.task=text-ranking`", "option.reranking")


INERT_TASK_KEYS: tuple[str, ...] = ()
