"""Gives a task's results the shapes of DJL's JVM engines. No JVM runs: the model is computed as on any other engine."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec

from rollserve.bodies.payloads import to_json
from rollserve.config.model import ModelSettings
from rollserve.errors import InvalidRequestError
from rollserve.handlers.backend import PipelineBackend, Response
from rollserve.handlers.steps import Steps

Results = Steps[list[Any]]
Predict = Callable[[list[Any], dict[str, Any]], Results]


@dataclass(frozen=True)
class JvmBackend(PipelineBackend):
    """Its requests are read, and its replies written, as a JVM engine would."""


def as_jvm_engine(backend: PipelineBackend, settings: ModelSettings) -> JvmBackend:
    translate = TRANSLATORS.get(backend.task)
    steps = partial(translate, backend.steps, settings) if translate else backend.steps
    return JvmBackend(backend.task, backend.pipeline, steps, backend.time_limit, backend.facts, backend.step_tokens)


def jvm_refusal(error: Exception) -> Response:
    response = Response.for_exception(error, invalid=400, failed=500)
    kind = "TranslateException" if response.status < 500 else "EngineException"
    message = msgspec.json.decode(response.reply(0).body)["error"]
    response.body = to_json({"code": response.status, "type": kind, "message": message})
    return response


def _fill_mask(predict: Predict, settings: ModelSettings, inputs: list[Any], given: dict[str, Any]) -> Results:
    results = yield from predict(inputs, {"top_k": settings.top_k} | given)
    if any(isinstance(candidate, list) for result in results for candidate in result):
        raise InvalidRequestError("A text has several masks. Send one in each.")
    return [[{"className": c["token_str"].strip(), "probability": c["score"]} for c in result] for result in results]


def _find_entities(predict: Predict, settings: ModelSettings, inputs: list[Any], given: dict[str, Any]) -> Results:
    def renamed(entity: dict[str, Any]) -> dict[str, Any]:
        return {"entity": entity.pop("entity_group"), "index": -1, **entity} if "entity_group" in entity else entity

    results = yield from predict(inputs, {"aggregation_strategy": settings.aggregation} | given)
    return [list(map(renamed, result)) for result in results]


def _answer(predict: Predict, settings: ModelSettings, inputs: list[Any], given: dict[str, Any]) -> Results:
    pairs = [
        {"question": item.get("question"), "context": item.get("paragraph", item.get("context"))}
        for item in _objects(inputs, '{"question": "q", "context": "c"}')
    ]
    results = yield from predict(pairs, given | {"top_k": 1})
    return [{"answer": result["answer"]} for result in results]


def _choose_labels(predict: Predict, settings: ModelSettings, inputs: list[Any], given: dict[str, Any]) -> Results:
    results = []
    for item in map(dict, _objects(inputs, '{"text": "t", "candidate_labels": ["a", "b"]}')):
        results += yield from predict([item.pop("text", None)], given | item)
    return results


def _objects(inputs: list[Any], example: str) -> list[dict[str, Any]]:
    if not all(isinstance(item, dict) for item in inputs):
        raise InvalidRequestError(f"Send an object such as {example}.")
    return inputs


# The tasks that a pipeline computes. The encoders' results need no change.
TRANSLATORS = {
    "fill-mask": _fill_mask,
    "token-classification": _find_entities,
    "question-answering": _answer,
    "zero-shot-classification": _choose_labels,
}
