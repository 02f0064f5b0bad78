"""Which LoRA adapter a request chooses. A name that is not registered is an error, and never means the base model."""

import contextlib
from collections.abc import Iterable, Mapping

from rollserve.bodies.payloads import JSON, Payload
from rollserve.config.adapters import Adapter
from rollserve.config.model import ModelConfig
from rollserve.errors import InvalidRequestError, RequestError, UnknownAdapterError
from rollserve.protocol import Generation

HEADER = "X-Amzn-SageMaker-Adapter-Identifier"
FIELD = "adapter"  # of a query or a form

_SHOWN_LENGTH = 200


def base_names(model: ModelConfig) -> set[str]:
    """The values of `model` that mean the base. DJL's async mode calls it lmi, and TGI calls it tgi."""
    settings = model.settings
    return {model.name, model.label, "lmi", "tgi", *filter(None, [settings.served_model_name, settings.model_id])}


def find(name: str, registered: Mapping[str, Adapter], model: ModelConfig) -> Adapter:
    if not model.settings.has_adapters:
        raise InvalidRequestError(
            "The request names a LoRA adapter, and LoRA is not enabled. Set option.enable_lora=true."
        )
    if adapter := registered.get(name):
        return adapter
    raise UnknownAdapterError(f"Adapter {name[:_SHOWN_LENGTH]} is not registered. /v1/models lists those that are.")


def choose(
    generations: Iterable[Generation], override: str | None, registered: Mapping[str, Adapter], model: ModelConfig
) -> list[Adapter | None]:
    """`override` is the header or the query field. After it come the body's own field, and then its `model`."""
    if not model.settings.has_adapters:
        return [find(name, {}, model) if (name := override or each.adapter) else None for each in generations]
    base = {"", *base_names(model)}
    names = (override or each.adapter or ("" if each.model in base else each.model) for each in generations)
    return [find(name, registered, model) if name else None for name in names]


def named_in_body(payload: Payload) -> str | None:
    """The one adapter that `adapters` names, read before any formatter has made sense of the rest."""
    with contextlib.suppress(RequestError):
        body = payload.json() if payload.media_type == JSON else None
        given = body.get("adapters") if isinstance(body, dict) else None
        first, *others = given if isinstance(given, list) and given else [given]
        if isinstance(first, str) and all(other == first for other in others):
            return first[: 2 * _SHOWN_LENGTH]
    return None
