"""Serves a model's own code in the test's process, as a worker would."""

import contextlib
import json
import os
import sys
from dataclasses import dataclass
from unittest import mock

from rollserve.handlers.staging import Staging
from rollserve.protocol import Failure, Invocation, Invoke
from rollserve.worker.djl import wrapped
from rollserve.worker.plan import make_plan
from tests.support.loading import context_for


@dataclass
class Answer:
    status: int
    headers: dict
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def lines(self):
        return [json.loads(line) for line in self.body.splitlines()]


@contextlib.contextmanager
def restoring(folder):
    """Undoes what planning does to its process."""
    with (
        contextlib.chdir(os.curdir),
        mock.patch.multiple(sys, path=list(sys.path), dont_write_bytecode=True),
        mock.patch.dict(os.environ),
        mock.patch.object(wrapped, "worker_state", wrapped.WorkerState()),
    ):
        try:
            yield
        finally:
            for name, module in list(sys.modules.items()):
                if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(folder)):
                    del sys.modules[name]


class Hosted:
    """Use it inside `restoring`."""

    def __init__(self, folder, **environ):
        os.environ.update(environ)
        self.service = make_plan(context_for(folder, **environ), Staging()).load()

    def send(self, body, headers=None):
        """Yields the reply's events. The service steps only when another is asked for."""
        body = json.dumps(body) if isinstance(body, dict | list) else body
        invocation = Invocation(body.encode() if isinstance(body, str) else body, headers or {})
        yield from self.service.add(self.service.prepare(Invoke(1, invocation)))
        while self.service.poll_timeout_s() is not None:
            yield from self.service.step()

    def post(self, body, headers=None):
        first, *rest = self.send(body, headers)
        if isinstance(first, Failure):
            return Answer(424, {}, first.message.encode())
        return Answer(first.status, first.headers, b"".join(event.body for event in (first, *rest)))
