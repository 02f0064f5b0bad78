"""Loads a model in the test's own process, as a worker would."""

from rollserve.config.deployment import Flags, load_deployment
from rollserve.handlers.backend import LoadContext
from rollserve.handlers.choice import plan_backend
from rollserve.protocol import Placement


def context_for(model, report=lambda _: None, **environ):
    (config,) = load_deployment(Flags(model=str(model)), environ).models
    return LoadContext(config, Placement((), 2, 1.0), report)


def load_backend(context):
    return plan_backend(context).load()
