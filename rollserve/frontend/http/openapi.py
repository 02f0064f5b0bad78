"""A route's description, from which both the router and /openapi.json are made."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
from aiohttp.typedefs import Handler

from rollserve import __version__


@dataclass(frozen=True)
class Route:
    method: str  # "*" takes every method, and is documented as POST.
    path: str
    handler: Handler
    summary: str = ""  # A route without one is left out of the document.
    schemas: tuple[type, ...] = ()  # the types that its JSON body may have


def describe_api(routes: Sequence[Route]) -> dict[str, Any]:
    types = list(dict.fromkeys(kind for route in routes for kind in route.schemas))
    references, components = msgspec.json.schema_components(types, ref_template="#/components/schemas/{name}")
    paths: dict[str, dict[str, Any]] = {}
    for route in (route for route in routes if route.summary):
        path = re.sub(r":[^}]*}", "}", route.path)  # OpenAPI's templates have no patterns.
        operation = paths.setdefault(path, {})[route.method.replace("*", "POST").lower()] = {
            "summary": route.summary,
            "parameters": [
                {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
                for name in re.findall(r"{(\w+)}", path)
            ],
            "responses": {
                "200": {"description": "The answer, in the route's dialect"},
                "default": {"description": "An error that names its cause, in the route's dialect"},
            },
        }
        if schemas := [references[types.index(kind)] for kind in route.schemas]:
            schema = schemas[0] if len(schemas) == 1 else {"anyOf": schemas}
            operation["requestBody"] = {"required": True, "content": {"application/json": {"schema": schema}}}
    return {
        "openapi": "3.1.0",
        "info": {"title": "rollserve", "version": __version__},
        "paths": paths,
        "components": {"schemas": components, "securitySchemes": {"apiKey": {"type": "http", "scheme": "bearer"}}},
        "security": [{}, {"apiKey": []}],
    }
