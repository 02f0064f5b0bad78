"""The HTTP routes: each picks a model and a dialect."""

from collections.abc import Callable
from typing import Any

from aiohttp import web

from rollserve.config.model import ModelConfig
from rollserve.config.server import ServerSettings
from rollserve.errors import UnavailableError
from rollserve.frontend.bodies import read_body, routing_value
from rollserve.frontend.dialects import chat, completions, lmi
from rollserve.frontend.dialects.call import Call
from rollserve.frontend.middleware import install_middleware
from rollserve.frontend.pool import Health
from rollserve.frontend.registry import Registry
from rollserve.frontend.replies import answer, json_reply

_STOPPING = Health("Unhealthy", "the server is shutting down")


class Routes:
    def __init__(self, registry: Registry, settings: ServerSettings) -> None:
        self.is_draining = False
        self.num_active = 0  # requests that a shutdown waits for
        self._registry = registry
        self._settings = settings

    def application(self) -> web.Application:
        app = web.Application(client_max_size=self._settings.max_request_size)
        install_middleware(app, self._settings)
        app.router.add_get("/ping", self._ping)
        app.router.add_post("/ping", self._ping)
        for path in ("/invocations", "/predictions/{model}", "/predictions/{model}/{version}"):
            app.router.add_post(path, self._invoke)
            app.router.add_put(path, self._invoke)
            app.router.add_options(path, self._options)
        app.router.add_post("/v1/completions", self._complete)
        app.router.add_post("/v1/chat/completions", self._chat)
        return app

    async def _ping(self, request: web.Request) -> web.Response:
        healths = {pool.model.label: _STOPPING if self.is_draining else pool.health for pool in self._registry.pools}
        body = {name: {key: value for key, value in vars(health).items() if value} for name, health in healths.items()}
        is_healthy = not self.is_draining and all(health.status == "Healthy" for health in healths.values())
        return json_reply(body, 200 if is_healthy else 503)

    async def _options(self, request: web.Request) -> web.Response:
        return json_reply({})

    async def _invoke(self, request: web.Request) -> web.StreamResponse:
        return await self._serve(request, _call_for_body, model_in_body=False)

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        return await self._serve(request, completions.CompletionCall, model_in_body=True)

    async def _chat(self, request: web.Request) -> web.StreamResponse:
        return await self._serve(request, chat.ChatCall, model_in_body=True)

    async def _serve(
        self, request: web.Request, parse: Callable[[dict[str, Any], ModelConfig], Call], *, model_in_body: bool
    ) -> web.StreamResponse:
        if self.is_draining:
            raise UnavailableError("The server is shutting down. Send the request to another instance.")
        self.num_active += 1
        try:
            body = await read_body(request, self._settings.max_request_size)
            name = request.match_info.get("model") or routing_value(request, "model_name")
            version = request.match_info.get("version") or routing_value(request, "model_version")
            if model_in_body and not name:
                pool = self._registry.find_openai(body["model"] if isinstance(body.get("model"), str) else None)
            else:
                pool = self._registry.find(name, version)
            return await answer(request, parse(body, pool.model), pool)
        finally:
            self.num_active -= 1


def _call_for_body(body: dict[str, Any], model: ModelConfig) -> Call:
    """On DJL's routes the body picks the schema, by its keys in this order."""
    if "prompt" in body:
        return completions.CompletionCall(body, model)
    if "inputs" not in body and "messages" in body:
        return chat.LmiChatCall(body, model)
    return lmi.parse(body, model)
