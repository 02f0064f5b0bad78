"""The routes for health and inference: each picks a model and a dialect."""

from collections.abc import Callable
from typing import Any

from aiohttp import web

from rollserve.config.model import ModelConfig
from rollserve.config.server import ServerSettings
from rollserve.errors import InvalidRequestError, UnavailableError
from rollserve.frontend.bodies import read_payload, routing_value
from rollserve.frontend.dialects import chat, completions, invocations
from rollserve.frontend.dialects.call import Call
from rollserve.frontend.management import Management
from rollserve.frontend.middleware import install_middleware
from rollserve.frontend.pool import Health, Pool
from rollserve.frontend.registry import Registry
from rollserve.frontend.relay import relay
from rollserve.frontend.replies import answer, json_reply

_STOPPING = Health("Unhealthy", "the server is shutting down")
_INVOCATION_PATHS = ("/invocations", "/predictions/{model}", "/predictions/{model}/{version}", "/models/{model}/invoke")


class Gate:
    """Counts the requests that a shutdown waits for, and refuses those that come after it has begun."""

    def __init__(self) -> None:
        self.is_closed = False
        self.num_inside = 0

    def __enter__(self) -> None:
        if self.is_closed:
            raise UnavailableError("The server is shutting down. Send the request to another instance.")
        self.num_inside += 1

    def __exit__(self, *_: object) -> None:
        self.num_inside -= 1


class Routes:
    def __init__(self, registry: Registry, settings: ServerSettings) -> None:
        self.gate = Gate()
        self._registry = registry
        self._settings = settings

    def application(self) -> web.Application:
        app = web.Application(client_max_size=self._settings.max_request_size)
        install_middleware(app, self._settings)
        app.router.add_get("/ping", self._ping)
        app.router.add_post("/ping", self._ping)
        for path in _INVOCATION_PATHS:
            app.router.add_route("*", path, self._invoke)
        app.router.add_post("/v1/completions", self._complete)
        app.router.add_post("/v1/chat/completions", self._chat)
        Management(self._registry, self._settings).add_routes(app.router)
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

    async def _invoke(self, request: web.Request) -> web.StreamResponse:
        if request.method == "OPTIONS":
            return json_reply({})
        with self.gate:
            payload = await read_payload(request, self._settings.max_request_size)
            pool = self._named_pool(request) or self._registry.find(None, routing_value(request, "model_version"))
            if pool.abilities.invokes:
                return await relay(request, payload.body, pool, self._settings)
            return await answer(request, invocations.parse(payload, request.headers.get("Accept"), pool.model), pool)

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        return await self._openai(request, completions.CompletionCall)

    async def _chat(self, request: web.Request) -> web.StreamResponse:
        return await self._openai(request, chat.ChatCall)

    async def _openai(
        self, request: web.Request, parse: Callable[[dict[str, Any], ModelConfig], Call]
    ) -> web.StreamResponse:
        with self.gate:
            payload = await read_payload(request, self._settings.max_request_size)
            body = invocations.read_object(payload)
            name = body.get("model")
            pool = self._named_pool(request) or self._registry.find_openai(name if isinstance(name, str) else None)
            if pool.abilities.generates:
                return await answer(request, parse(body, pool.model), pool)
            if not pool.model.has_user_code:
                raise InvalidRequestError(
                    f"{pool.model.label} does not generate text in a rolling batch. Send its requests to /invocations."
                )
            return await relay(request, payload.body, pool, self._settings)  # in DJL, these are aliases of /invocations

    def _named_pool(self, request: web.Request) -> Pool | None:
        name = request.match_info.get("model") or routing_value(request, "model_name")
        if not name:
            return None
        return self._registry.find(name, request.match_info.get("version") or routing_value(request, "model_version"))
