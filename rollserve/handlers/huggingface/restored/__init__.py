"""The pipelines that transformers 5 dropped, under their old names and with their old inputs and results."""

from typing import Any

import transformers
import transformers.pipelines as pipelines
from transformers.pipelines import PIPELINE_REGISTRY

from rollserve.handlers.huggingface.restored.answers import QuestionAnswering
from rollserve.handlers.huggingface.restored.images import ImageToText, VisualQuestionAnswering
from rollserve.handlers.huggingface.restored.texts import TextToText

_TASKS = {
    "question-answering": (QuestionAnswering, "AutoModelForQuestionAnswering"),
    **dict.fromkeys(("text2text-generation", "summarization", "translation"), (TextToText, "AutoModelForSeq2SeqLM")),
    "image-to-text": (ImageToText, "AutoModelForImageTextToText"),
    **dict.fromkeys(
        ("visual-question-answering", "vqa"), (VisualQuestionAnswering, "AutoModelForVisualQuestionAnswering")
    ),
}


def register() -> None:
    """Adds the tasks that transformers.pipeline() lacks, for us and for users' scripts."""
    tasks = PIPELINE_REGISTRY.supported_tasks
    if "translation" in tasks:  # This is transformers 4, or they are restored already.
        return
    for task, (pipeline, model) in _TASKS.items():
        tasks.setdefault(task, {"impl": pipeline, "pt": (getattr(transformers, model),), "default": {}, "type": "text"})
    PIPELINE_REGISTRY.supported_tasks = _WithLanguagePairs(tasks)
    # It refuses the dropped tasks, and gives image-to-text to a pipeline that needs a text too.
    vars(pipelines)["_resolve_deprecated_task"] = lambda task: task


class _WithLanguagePairs(dict[str, Any]):
    """Knows every translation_XX_to_YY."""

    def __contains__(self, task: object) -> bool:
        return super().__contains__(task) or str(task).startswith("translation_")

    def __missing__(self, task: str) -> Any:
        if task not in self:
            raise KeyError(task)
        return self["translation"]
