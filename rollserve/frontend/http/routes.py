"""The routes for health and inference: each picks a model and a dialect."""

import asyncio
from collections.abc import Iterator
from functools import partial

import msgspec
from aiohttp import web

from rollserve.bodies.payloads import JSON, Payload
from rollserve.config.adapters import Adapter
from rollserve.config.server import ServerSettings
from rollserve.config.specs import name_for
from rollserve.dialects import adapters, invocations, sessions, tei, tgi
from rollserve.dialects.call import Call
from rollserve.dialects.errors import TOOLKIT_FAULTS, lmi_error, toolkit_error
from rollserve.dialects.table import DIALECTS, DJL, Operation, operation_for, paths_for
from rollserve.errors import InvalidRequestError, ModelNotFoundError, RequestError, UnavailableError
from rollserve.frontend.fleet.pool import Health, Pool
from rollserve.frontend.fleet.registry import Registry
from rollserve.frontend.fleet.stats import RequestStats
from rollserve.frontend.http import console, sagemaker
from rollserve.frontend.http.adapters import AdapterRoutes
from rollserve.frontend.http.admission import AdmissionControl
from rollserve.frontend.http.management import Management
from rollserve.frontend.http.metrics import Metrics
from rollserve.frontend.http.middleware import REQUEST_BODY, SERVED_BY, Middleware, json_reply
from rollserve.frontend.http.openapi import Route, describe_api
from rollserve.frontend.http.parsers import Parsers
from rollserve.frontend.http.relay import invocation_of, relay
from rollserve.frontend.http.replies import answer, named_adapter, predict
from rollserve.frontend.http.status import describe_status
from rollserve.frontend.http.tracing import tracer_for
from rollserve.frontend.http.transform import execution_parameters
from rollserve.frontend.http.writer import ResponseWriter
from rollserve.protocol import custom_attributes
from rollserve.sessions import SESSION_HEADER

_STOPPING = Health("Unhealthy", "the server is shutting down")
_ALIASES_OF_INVOCATIONS = ("/v1/chat/completions", "/v1/completions")  # for a custom handler, as in DJL
_RUNTIME_ROUTES = (
    ("/endpoints/{endpoint}/invocations", "SageMaker's InvokeEndpoint", sagemaker.InvokeWriter),
    ("/endpoints/{endpoint}/invocations-response-stream", "The same, as an event stream", sagemaker.EventStreamWriter),
)


class Routes:
    def __init__(self, registry: Registry, settings: ServerSettings) -> None:
        self.admission = AdmissionControl(settings)
        self._registry = registry
        self._settings = settings
        self._stats = RequestStats()
        self._parsers = Parsers()
        self._tracer = tracer_for(settings)
        self.table = list(self._routes())

    def application(self) -> web.Application:
        app = web.Application()
        Middleware(self._settings, self._stats, self._tracer).install(app)
        if tracer := self._tracer:
            app.on_cleanup.append(lambda _: tracer.close())
        app.add_routes(web.route(route.method, route.path, route.handler) for route in self.table)
        return app

    def _routes(self) -> Iterator[Route]:
        for dialect in DIALECTS:
            for operation in dialect.operations:
                method, handler = ("*", self._invoke) if dialect is DJL else ("POST", partial(self._call, operation))
                yield Route(method, operation.path, handler, operation.summary, operation.schemas)
        for path, summary, writer in _RUNTIME_ROUTES:
            yield Route("POST", path, partial(self._invoke_endpoint, writer), summary, DJL.operations[0].schemas)
        metrics = Metrics(self._registry, self._stats, self.admission)
        yield Route("GET", "/ping", self._ping, "Whether each model can serve, and if not, why")
        yield Route("POST", "/ping", self._ping)
        yield Route("GET", "/execution-parameters", self._execution_parameters, "How batch transform should call")
        yield Route("GET", "/health", self._health, "TGI's health check")
        yield Route("GET", "/info", self._info, "TGI's description of the model")
        yield Route("GET", "/v1/models", self._list_models, "OpenAI's list of models")
        yield Route("GET", "/v1/models/{model:.+}", self._get_model, "One entry of that list")
        yield Route("GET", "/metrics", metrics.reply, "Metrics for Prometheus")
        yield Route("GET", "/server/metrics", metrics.reply, "The same, at DJL's path")
        yield Route("GET", "/status", self._status, "Models, workers, counts and effective settings")
        yield Route("GET", "/openapi.json", self._openapi, "This document")
        yield from AdapterRoutes(self._registry, self._settings, self.admission).routes()
        yield from Management(self._registry, self._settings, self.admission).routes()
        yield from console.routes()

    async def _ping(self, request: web.Request) -> web.Response:
        """A model registered after start-up cannot fail the check while another serves, since the platform would
        replace a working server.
        """
        models, is_closed = self._registry.models, self.admission.is_closed
        healths = {model.pool.model.label: _STOPPING if is_closed else model.pool.health for model in models}
        serving = [model for model in models if model.pool.health.status == "Healthy"]
        has_started = all(model in serving for model in models if model.is_from_startup)
        is_healthy = has_started and (serving or not models or self._settings.multi_model)
        body = {name: {key: value for key, value in vars(health).items() if value} for name, health in healths.items()}
        return json_reply(body, 200 if is_healthy and not is_closed else 503)

    async def _health(self, request: web.Request) -> web.Response:
        ping = await self._ping(request)
        if ping.status != 200:
            raise UnavailableError(f"The server cannot serve: {ping.text}")
        return web.Response()

    async def _invoke(self, request: web.Request) -> web.StreamResponse:
        if request.method == "OPTIONS":
            return json_reply({})
        with self.admission.admit(request) as admitted:
            payload = await admitted.read()
            pool = self._named_pool(request) or self._registry.find(None, _routing_value(request, "model_version"))
            return await self._serve_body(ResponseWriter(request), payload, pool)

    async def _invoke_endpoint(self, writer_type: type[ResponseWriter], request: web.Request) -> web.StreamResponse:
        """As on SageMaker, the container's errors reach the client as a ModelError."""
        writer = writer_type(request)
        try:
            with self.admission.admit(request) as admitted:
                payload = await admitted.read()
                return await self._serve_body(writer, payload, self._named_pool(request) or self._endpoint(request))
        except ModelNotFoundError as error:
            return sagemaker.aws_error("ValidationError", 400, str(error))
        except RequestError as error:
            status, body = lmi_error(error, self._settings)
            return sagemaker.model_error(status, msgspec.json.encode(body))

    async def _serve_body(self, writer: ResponseWriter, payload: Payload, pool: Pool) -> web.StreamResponse:
        request, settings = writer.request, pool.model.settings
        request[SERVED_BY] = pool.stats, payload.body
        if pool.abilities.generates:
            session_id = request.headers.get(SESSION_HEADER)
            if (kind := sessions.request_type(payload)) is not None:
                return writer.whole(*await asyncio.to_thread(sessions.answer, kind, session_id, settings))
            sessions.check(session_id, settings)
        adapter = await self._adapter_of(request, payload, pool)
        if pool.abilities.invokes or (adapter and adapter.has_code):
            return await relay(writer, invocation_of(request, payload.body, self._settings), pool, adapter)
        try:
            call = await self._parsers.run(invocations.parse, payload, request.headers.get("Accept"), pool.model)
            return await answer(writer, call, pool)
        except TOOLKIT_FAULTS as error:
            if not settings.container.answers_as_pipelines:
                raise
            status, body = toolkit_error(error)
            return writer.whole(msgspec.json.encode(body), {"Content-Type": JSON}, status)

    async def _call(self, operation: Operation, request: web.Request) -> web.StreamResponse:
        with self.admission.admit(request) as admitted:
            payload, writer = await admitted.read(), ResponseWriter(request)
            request[REQUEST_BODY] = payload.body
            pool = self._named_pool(request) or await self._pool_for_body(operation, payload)
            request[SERVED_BY] = pool.stats, payload.body
            operation = operation_for(operation, pool.abilities)
            if operation.suits(pool.abilities):
                sessions.check(request.headers.get(SESSION_HEADER), pool.model.settings)
                if name := named_adapter(request):
                    adapters.find(name, pool.adapters.table.adapters, pool.model)
                call = await self._parsers.run(operation.read, payload, pool.model)
                return await (answer(writer, call, pool) if isinstance(call, Call) else predict(writer, call, pool))
            if pool.model.has_user_code and operation.path in _ALIASES_OF_INVOCATIONS:
                return await self._serve_body(writer, payload, pool)
            raise _wrong_route(operation, pool)

    async def _list_models(self, request: web.Request) -> web.Response:
        cards = [card for model in self._registry.models for card in _model_cards(model.pool).values()]
        return json_reply({"object": "list", "data": cards})

    async def _get_model(self, request: web.Request) -> web.Response:
        pool = self._registry.find_by_any_name(name := request.match_info["model"])
        if pool.model.settings.has_adapters and name not in adapters.base_names(pool.model):
            return json_reply(_model_cards(pool)[adapters.find(name, pool.adapters.table.adapters, pool.model).name])
        return json_reply(_model_cards(pool)[pool.model.label])

    async def _info(self, request: web.Request) -> web.Response:
        pool = self._named_pool(request) or self._registry.find(None)
        known = pool.model, pool.abilities, len(pool.supervisors)
        return json_reply(tgi.info(*known) | tei.info(*known))

    async def _execution_parameters(self, request: web.Request) -> web.Response:
        return json_reply(execution_parameters([model.pool for model in self._registry.models], self._settings))

    async def _openapi(self, request: web.Request) -> web.Response:
        return json_reply(describe_api(self.table))

    async def _status(self, request: web.Request) -> web.Response:
        return json_reply(describe_status(self._registry, self._settings, self.admission, self._tracer))

    def _named_pool(self, request: web.Request) -> Pool | None:
        name = request.match_info.get("model") or _routing_value(request, "model_name")
        if not name:
            return None
        return self._registry.find(name, request.match_info.get("version") or _routing_value(request, "model_version"))

    async def _adapter_of(self, request: web.Request, payload: Payload, pool: Pool) -> Adapter | None:
        """The adapter of a whole request. The body is parsed for this only if a worker may have to read it."""
        model, table = pool.model, pool.adapters.table
        if model.settings.has_adapters:
            name = named_adapter(request)
            if not name and (table.has_code or pool.abilities.invokes):
                name = await self._parsers.run(adapters.named_in_body, payload)
        else:  # A handler may have its own use for the query.
            name = request.headers.get(adapters.HEADER) if model.has_user_code else named_adapter(request)
        return adapters.find(name, table.adapters, model) if name else None

    async def _pool_for_body(self, operation: Operation, payload: Payload) -> Pool:
        """A lone model serves whatever the body names, so then the body is not parsed twice."""
        is_alone = len(self._registry.models) == 1
        name = None if is_alone else await self._parsers.run(operation.read_model_name, payload)
        return self._registry.find_by_any_name(name)

    def _endpoint(self, request: web.Request) -> Pool:
        """Picks the first of the two headers and the endpoint that names a model, as given or through name_for."""
        headers = (request.headers.get(f"X-Amzn-SageMaker-{name}") for name in ("Target-Model", "Inference-Component"))
        given = [name.removesuffix(".tar.gz") for name in (*headers, request.match_info["endpoint"]) if name]
        loaded = {model.spec.name for model in self._registry.models}
        candidates = (candidate for name in given for candidate in (name, name_for(name)))
        return self._registry.find_by_any_name(next((name for name in candidates if name in loaded), given[0]))


def _wrong_route(operation: Operation, pool: Pool) -> InvalidRequestError:
    problem = "does not generate text in a rolling batch"
    if operation.task:
        problem = f"is not served for {operation.path.rpartition('/')[2]}. That takes option.task={operation.task}"
    paths = ", ".join(["/invocations", *paths_for(pool.abilities)])
    return InvalidRequestError(f"{pool.model.label} {problem}. Send its requests to {paths}.")


def _routing_value(request: web.Request, name: str) -> str | None:
    """Tries the query, then a header, then SageMaker's custom attributes."""
    value = (request.query.get(name) if request.query_string else None) or request.headers.get(name)
    attributes = request.headers.get("X-Amzn-SageMaker-Custom-Attributes")
    return value or (custom_attributes(attributes).get(name) if attributes else None) or None


def _model_cards(pool: Pool) -> dict[str, object]:
    label = pool.model.label
    card = {"id": label, "object": "model", "created": int(pool.created_at), "owned_by": "rollserve"}
    registered = pool.adapters.table.adapters.items()
    return {label: card} | {name: card | {"id": name, "root": each.src, "parent": label} for name, each in registered}
