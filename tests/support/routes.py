"""The routes of a server that is never started."""

from rollserve.config.deployment import Flags, load_deployment
from rollserve.frontend.fleet.registry import Registry
from rollserve.frontend.http.openapi import describe_api
from rollserve.frontend.http.routes import Routes
from rollserve.host import Host

_DEPLOYMENT = load_deployment(Flags(), {"SERVING_LOAD_MODELS": "NONE"})
ROUTES = Routes(Registry(_DEPLOYMENT, Host(1)), _DEPLOYMENT.server)
OPERATIONS = [
    f"{method.upper()} {path}" for path, item in describe_api(ROUTES.table)["paths"].items() for method in item
]
