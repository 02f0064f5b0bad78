"""A small request that a model can answer, for the console's request box."""

import base64
import io
import json
import math
import wave
from collections.abc import Sequence
from typing import Any

NEEDS_A_FILE = ""  # in place of an example

_MAX_NUMBERS = 1024
_SENTENCE = "Ada Lovelace loved living in London."
_QUESTION = "Where is Paris?"
_LABELS = {"candidate_labels": ["history", "sport"]}
# A blue square, as a PNG:
_IMAGE = (
    "iVBORw0KGgoAAAANSUhEUgAAAAgAAAAIAQMAAAD+wSzIAAAAA1BMVEUlY+vg9LpFAAAAC0lEQVR42mNgQAUAABAAAaoZ+IIAAAAASUVORK5CYII="
)
_SOUND_RATE = 8000
_INPUTS: dict[str, object] = {
    "text-embedding": ["The first text", "The second text"],
    "text-ranking": [{"text": _QUESTION, "text_pair": text} for text in ("Paris is in France.", "Cats sleep a lot.")],
    "question-answering": {"question": _QUESTION, "context": "Paris is in France."},
    "table-question-answering": {"query": _QUESTION, "table": {"City": ["Paris"], "Country": ["France"]}},
    "visual-question-answering": {"image": _IMAGE, "question": "What colour is it?"},
    "document-question-answering": {"image": _IMAGE, "question": "Who?", "word_boxes": [["Ada", [0, 0, 9, 9]]]},
    "zero-shot-object-detection": {"image": _IMAGE, **_LABELS},
}
_TAKE_AN_IMAGE = ("image-", "object-detection", "depth-estimation", "mask-generation")


def for_task(task: str, pipeline: Any, *, is_jvm: bool = False) -> str:
    if is_jvm and task == "zero-shot-classification":
        return json.dumps({"text": _SENTENCE, **_LABELS})
    has_labels = task.startswith("zero-shot") and task not in _INPUTS
    return json.dumps({"inputs": _inputs(task, pipeline), **({"parameters": _LABELS} if has_labels else {})})


def for_array(shape: Sequence[object]) -> str:
    """A dimension that is not a number is taken to be 1."""
    sizes = [size if isinstance(size, int) else 1 for size in shape]
    if not sizes or math.prod(sizes) > _MAX_NUMBERS:
        return NEEDS_A_FILE
    zeros: object = 0
    for size in reversed(sizes):
        zeros = [zeros] * size
    return json.dumps({"inputs": zeros})


def _inputs(task: str, pipeline: Any) -> object:
    if task == "fill-mask":
        return f"Paris is the capital of {pipeline.tokenizer.mask_token}."
    if task in _INPUTS:
        return _INPUTS[task]
    if task.endswith(("audio-classification", "speech-recognition")):
        return _silence()
    return _IMAGE if any(word in task for word in _TAKE_AN_IMAGE) else _SENTENCE


def _silence() -> str:
    with wave.open(file := io.BytesIO(), "wb") as sound:
        sound.setparams((1, 1, _SOUND_RATE, 0, "NONE", ""))
        sound.writeframes(b"\x80" * (_SOUND_RATE // 10))
    return base64.b64encode(file.getvalue()).decode()
