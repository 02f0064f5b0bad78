"""/openapi.json, generated from the types that requests are validated against."""

import functools
import re
from typing import Any

import msgspec

from rollserve import __version__
from rollserve.frontend.dialects.chat import ChatRequest
from rollserve.frontend.dialects.completions import CompletionRequest
from rollserve.frontend.dialects.embeddings import EmbeddingRequest
from rollserve.frontend.dialects.lmi import LmiParameters
from rollserve.frontend.dialects.messages import Dialog
from rollserve.frontend.dialects.tgi import Text, TgiParameters


class LmiRequest(msgspec.Struct):
    """A generative model's request. Other tasks and custom handlers take what they like."""

    inputs: Text | list[Dialog]
    parameters: LmiParameters | None = None
    stream: bool = False


class TgiRequest(msgspec.Struct):
    inputs: Text
    parameters: TgiParameters | None = None
    stream: bool = False


class Registration(msgspec.Struct):
    """Each field may also be a query parameter."""

    url: str
    model_name: str | None = None
    model_version: str | None = None
    engine: str | None = None
    device: str | None = None
    batch_size: int | None = None
    max_batch_delay: int | None = None
    job_queue_size: int | None = None
    max_idle_time: int | None = None
    min_worker: int | None = None
    max_worker: int | None = None
    synchronous: bool = True


class Scaling(msgspec.Struct):
    min_worker: int | None = None
    max_worker: int | None = None
    device: str | None = None


_INVOCATION = (LmiRequest, ChatRequest, CompletionRequest)

# For each operation, its summary and the types that its body may have.
OPERATIONS: dict[str, tuple[str, tuple[type, ...]]] = {
    "GET /ping": ("Whether each model can serve, and if not, why", ()),
    "POST /invocations": ("Inference on the default model", _INVOCATION),
    "POST /predictions/{model}": ("Inference on a named model", _INVOCATION),
    "POST /predictions/{model}/{version}": ("Inference on one version of a model", _INVOCATION),
    "POST /models/{model}/invoke": ("Inference in SageMaker's multi-model mode", _INVOCATION),
    "POST /endpoints/{endpoint}/invocations": ("SageMaker's InvokeEndpoint", _INVOCATION),
    "POST /endpoints/{endpoint}/invocations-response-stream": ("InvokeEndpointWithResponseStream", _INVOCATION),
    "POST /v1/chat/completions": ("OpenAI's chat", (ChatRequest,)),
    "POST /v1/completions": ("OpenAI's completions", (CompletionRequest,)),
    "POST /v1/embeddings": ("OpenAI's embeddings", (EmbeddingRequest,)),
    "GET /v1/models": ("OpenAI's list of models", ()),
    "GET /v1/models/{model}": ("One entry of that list", ()),
    "POST /": ("TGI's generation, streamed if the body asks", (TgiRequest,)),
    "POST /generate": ("TGI's generation", (TgiRequest,)),
    "POST /generate_stream": ("TGI's generation, as server-sent events", (TgiRequest,)),
    "POST /tokenize": ("TGI's tokenization", (TgiRequest,)),
    "GET /info": ("TGI's description of the model", ()),
    "GET /health": ("TGI's health check", ()),
    "GET /models": ("Lists the models", ()),
    "POST /models": ("Loads a model", (Registration,)),
    **{
        f"{method} {path}": operation
        for path in ("/models/{model}", "/models/{model}/{version}")
        for method, operation in {
            "GET": ("Describes a model and its workers", ()),
            "PUT": ("Scales a model's workers", (Scaling,)),
            "DELETE": ("Unloads a model", ()),
        }.items()
    },
    "GET /metrics": ("Metrics for Prometheus", ()),
    "GET /server/metrics": ("The same, at DJL's path", ()),
    "GET /status": ("Models, workers, counts and effective settings", ()),
    "GET /openapi.json": ("This document", ()),
}


@functools.cache
def describe_api() -> dict[str, Any]:
    types = list(dict.fromkeys(kind for _, kinds in OPERATIONS.values() for kind in kinds))
    references, components = msgspec.json.schema_components(types, ref_template="#/components/schemas/{name}")
    schemas = dict(zip(types, references, strict=True))
    paths: dict[str, dict[str, Any]] = {}
    for operation, (summary, kinds) in OPERATIONS.items():
        method, path = operation.split()
        entry = paths.setdefault(path, {})[method.lower()] = {
            "summary": summary,
            "parameters": [
                {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
                for name in re.findall(r"{(\w+)}", path)
            ],
            "responses": {
                "200": {"description": "The answer, in the route's dialect"},
                "default": {"description": "An error that names its cause, in the route's dialect"},
            },
        }
        if kinds:
            schema = schemas[kinds[0]] if len(kinds) == 1 else {"anyOf": [schemas[kind] for kind in kinds]}
            entry["requestBody"] = {"required": True, "content": {"application/json": {"schema": schema}}}
    return {
        "openapi": "3.1.0",
        "info": {"title": "rollserve", "version": __version__},
        "paths": paths,
        "components": {"schemas": components, "securitySchemes": {"apiKey": {"type": "http", "scheme": "bearer"}}},
        "security": [{}, {"apiKey": []}],
    }
