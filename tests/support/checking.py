"""Runs `rollserve check` in the test's own process, which imports torch only once."""

import msgspec

from rollserve.check import deployment
from rollserve.config.deployment import Flags
from rollserve.host import Host


def lines_of(findings):
    return "\n".join("{level} {topic}: {message}".format(**finding) for finding in findings)


def check_here(*locations, gpus=(), **environ):
    report = deployment.check_deployment(Flags(models=list(map(str, locations))), environ, Host(2, gpus))
    sections = (report.server, *report.models)
    return lines_of(msgspec.to_builtins(finding) for section in sections for finding in section.findings)
