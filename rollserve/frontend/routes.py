"""The routes for health and inference: each picks a model and a dialect."""

import functools
from collections.abc import Callable
from typing import Any

import msgspec
from aiohttp import web

from rollserve.config.model import ModelConfig
from rollserve.config.server import ServerSettings
from rollserve.config.specs import name_for
from rollserve.errors import InvalidRequestError, ModelNotFoundError, RequestError, UnavailableError
from rollserve.frontend import console, sagemaker
from rollserve.frontend.dialects import invocations, tgi
from rollserve.frontend.dialects.call import Call
from rollserve.frontend.dialects.chat import ChatCall
from rollserve.frontend.dialects.completions import CompletionCall
from rollserve.frontend.dialects.embeddings import EmbeddingCall
from rollserve.frontend.dialects.errors import lmi_error
from rollserve.frontend.gate import Gate
from rollserve.frontend.management import Management
from rollserve.frontend.metrics import Metrics
from rollserve.frontend.middleware import TERMS, Middleware, json_reply, route_of
from rollserve.frontend.openapi import describe_api
from rollserve.frontend.pool import Health, Pool
from rollserve.frontend.registry import Registry
from rollserve.frontend.relay import invocation_of, relay
from rollserve.frontend.replies import answer
from rollserve.frontend.stats import RequestStats
from rollserve.frontend.status import describe_status
from rollserve.frontend.wire import Wire
from rollserve.payloads import Payload
from rollserve.protocol import Reply, custom_attributes

Parse = Callable[[dict[str, Any], ModelConfig], Call]

_STOPPING = Health("Unhealthy", "the server is shutting down")
_INVOCATION_PATHS = ("/invocations", "/predictions/{model}", "/predictions/{model}/{version}", "/models/{model}/invoke")
_GENERATION_PATHS: dict[str, Parse] = {
    "/v1/completions": CompletionCall,
    "/v1/chat/completions": ChatCall,
    "/": functools.partial(tgi.TgiCall, stream=None),
    "/generate": functools.partial(tgi.TgiCall, stream=False),
    "/generate_stream": functools.partial(tgi.TgiCall, stream=True),
    "/tokenize": tgi.TokenizeCall,
}
_RUNTIME_PATHS = {
    "/endpoints/{endpoint}/invocations": sagemaker.InvokeWire,
    "/endpoints/{endpoint}/invocations-response-stream": sagemaker.EventStreamWire,
}


class Routes:
    def __init__(self, registry: Registry, settings: ServerSettings) -> None:
        self.gate = Gate(settings)
        self._registry = registry
        self._settings = settings

    def application(self) -> web.Application:
        app, stats = web.Application(), RequestStats()
        Middleware(self._settings, stats).install(app)
        app.router.add_get("/ping", self._ping)
        app.router.add_post("/ping", self._ping)
        app.router.add_get("/health", self._health)
        for path in _INVOCATION_PATHS:
            app.router.add_route("*", path, self._invoke)
        for path in _GENERATION_PATHS:
            app.router.add_post(path, self._generate)
        for path in _RUNTIME_PATHS:
            app.router.add_post(path, self._invoke_endpoint)
        app.router.add_post("/v1/embeddings", self._embed)
        app.router.add_get("/v1/models", self._list_models)
        app.router.add_get("/v1/models/{model:.+}", self._get_model)
        app.router.add_get("/info", self._info)
        app.router.add_get("/openapi.json", self._openapi)
        app.router.add_get("/status", self._status)
        metrics = Metrics(self._registry, stats, self.gate)
        app.router.add_get("/metrics", metrics.reply)
        app.router.add_get("/server/metrics", metrics.reply)
        Management(self._registry, self._settings, self.gate).add_routes(app.router)
        console.add_routes(app.router)
        return app

    async def _ping(self, request: web.Request) -> web.Response:
        """A model that was registered later cannot fail the check while another serves, or the platform would
        replace a working server."""
        models = self._registry.models
        healths = {model.pool.model.label: _STOPPING if self.gate.is_closed else model.pool.health for model in models}
        serving = [model for model in models if model.pool.health.status == "Healthy"]
        is_healthy = all(model in serving for model in models if model.is_from_startup) and bool(
            serving or not models or self._settings.multi_model
        )
        body = {name: {key: value for key, value in vars(health).items() if value} for name, health in healths.items()}
        return json_reply(body, 200 if is_healthy and not self.gate.is_closed else 503)

    async def _health(self, request: web.Request) -> web.Response:
        ping = await self._ping(request)
        if ping.status != 200:
            raise UnavailableError(f"The server cannot serve: {ping.text}")
        return web.Response()

    async def _invoke(self, request: web.Request) -> web.StreamResponse:
        if request.method == "OPTIONS":
            return json_reply({})
        with self.gate.admit(request) as admission:
            payload = await admission.read()
            pool = self._named_pool(request) or self._registry.find(None, _routing_value(request, "model_version"))
            return await self._serve_body(request, Wire(request), payload, pool)

    async def _invoke_endpoint(self, request: web.Request) -> web.StreamResponse:
        """What fails in the container reaches a client of the runtime as a ModelError."""
        wire = _RUNTIME_PATHS[route_of(request)](request)
        try:
            with self.gate.admit(request) as admission:
                payload = await admission.read()
                return await self._serve_body(
                    request, wire, payload, self._named_pool(request) or self._endpoint(request)
                )
        except ModelNotFoundError as error:
            return sagemaker.aws_error("ValidationError", 400, str(error))
        except RequestError as error:
            status, body = lmi_error(error, self._settings)
            return sagemaker.model_error(status, msgspec.json.encode(body))

    async def _serve_body(self, request: web.Request, wire: Wire, payload: Payload, pool: Pool) -> web.StreamResponse:
        if pool.abilities.invokes:
            return await relay(wire, invocation_of(request, payload.body, self._settings), pool)
        return await answer(wire, invocations.parse(payload, request.headers.get("Accept"), pool.model), pool)

    async def _generate(self, request: web.Request) -> web.StreamResponse:
        with self.gate.admit(request) as admission:
            payload = await admission.read()
            body, pool = self._read_json(request, payload)
            if pool.abilities.generates:
                return await answer(Wire(request), _GENERATION_PATHS[route_of(request)](body, pool.model), pool)
            if pool.model.has_user_code and request.path.startswith("/v1/"):  # in DJL, an alias of /invocations
                return await self._serve_body(request, Wire(request), payload, pool)
            raise InvalidRequestError(
                f"{pool.model.label} does not generate text in a rolling batch. Send its requests to /invocations."
            )

    async def _embed(self, request: web.Request) -> web.Response:
        with self.gate.admit(request) as admission:
            body, pool = self._read_json(request, await admission.read())
            if pool.abilities.task != "text-embedding":
                raise InvalidRequestError(
                    f"{pool.model.label} is not served for embeddings. That takes option.task=text-embedding."
                )
            call = EmbeddingCall(body, pool.model)
            with pool.submit([call.invocation], request[TERMS]) as ticket:
                _, reply = await ticket.next()
            assert isinstance(reply, Reply)
            if reply.status != 200:
                raise InvalidRequestError(msgspec.json.decode(reply.body)["error"])
            return json_reply(call.whole(reply.body))

    async def _list_models(self, request: web.Request) -> web.Response:
        return json_reply({"object": "list", "data": [_model_card(model.pool) for model in self._registry.models]})

    async def _get_model(self, request: web.Request) -> web.Response:
        return json_reply(_model_card(self._registry.find_by_any_name(request.match_info["model"])))

    async def _info(self, request: web.Request) -> web.Response:
        pool = self._named_pool(request) or self._registry.find(None)
        return json_reply(tgi.info(pool.model, pool.abilities, len(pool.supervisors)))

    async def _openapi(self, request: web.Request) -> web.Response:
        return json_reply(describe_api())

    async def _status(self, request: web.Request) -> web.Response:
        return json_reply(describe_status(self._registry, self._settings))

    def _read_json(self, request: web.Request, payload: Payload) -> tuple[dict[str, Any], Pool]:
        """For the routes whose body may name the model."""
        body = invocations.read_object(payload)
        name = body.get("model")
        return (
            body,
            self._named_pool(request) or self._registry.find_by_any_name(name if isinstance(name, str) else None),
        )

    def _named_pool(self, request: web.Request) -> Pool | None:
        if "X-Amzn-SageMaker-Adapter-Identifier" in request.headers:  # or the base model would answer in its place
            raise InvalidRequestError(
                "LoRA adapters are not supported. Merge the adapter into the model."
            )
        name = request.match_info.get("model") or _routing_value(request, "model_name")
        if not name:
            return None
        return self._registry.find(name, request.match_info.get("version") or _routing_value(request, "model_version"))

    def _endpoint(self, request: web.Request) -> Pool:
        """The first of these that is a model's name, as given or as a model would be named after it."""
        headers = (request.headers.get(f"X-Amzn-SageMaker-{name}") for name in ("Target-Model", "Inference-Component"))
        given = [name.removesuffix(".tar.gz") for name in (*headers, request.match_info["endpoint"]) if name]
        loaded = {model.spec.name for model in self._registry.models}
        candidates = (candidate for name in given for candidate in (name, name_for(name)))
        return self._registry.find_by_any_name(next((name for name in candidates if name in loaded), given[0]))


def _routing_value(request: web.Request, name: str) -> str | None:
    """From the query, else a header, else SageMaker's custom attributes."""
    value = (request.query.get(name) if request.query_string else None) or request.headers.get(name)
    attributes = request.headers.get("X-Amzn-SageMaker-Custom-Attributes")
    return value or (custom_attributes(attributes).get(name) if attributes else None) or None


def _model_card(pool: Pool) -> object:
    return {"id": pool.model.label, "object": "model", "created": int(pool.created_at), "owned_by": "rollserve"}
