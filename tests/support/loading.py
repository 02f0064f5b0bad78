"""Loads a model in the test's own process, as a worker would."""

from rollserve.check.findings import Recorder
from rollserve.check.probe import Probe
from rollserve.config.deployment import Flags, load_deployment
from rollserve.handlers.backend import LoadContext
from rollserve.handlers.choice import plan_backend
from rollserve.protocol import Placement


def context_for(model, report=lambda _: None, **environ):
    (config,) = load_deployment(Flags(model=str(model)), environ).models
    return LoadContext(config, Placement((), 1, 1.0), report)


def load_backend(context):
    return plan_backend(context).load()


def probe_here(request):
    """Takes the place of `run_probe`, which starts a process."""
    findings = []
    Probe(request, Recorder(findings.append)).run()
    return findings
