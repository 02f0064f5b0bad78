"""Answers a request to /invocations in the test's own process, with the dialects and the service of a real server."""

import itertools
import json
from dataclasses import replace

from rollserve.bodies.payloads import Payload
from rollserve.dialects import invocations
from rollserve.dialects.transcript import Transcript
from rollserve.errors import InvalidRequestError
from rollserve.protocol import Failure, Generate
from rollserve.worker.services.generation import GenerationService
from tests.support.loading import context_for, load_backend


class Generating:
    def __init__(self, folder, **environ):
        context = context_for(folder, **environ)
        self._service = GenerationService(load_backend(context), context.model.settings)
        self.ready = self._service.ready
        self.model = replace(context.model, generation_defaults=self.ready.generation_defaults)
        self._ids = itertools.count(1)

    def parse(self, body):
        return invocations.parse(Payload(json.dumps(body).encode()), None, self.model)

    def __call__(self, body):
        call = self.parse(body)
        return json.loads(call.body(list(map(self._generate, call.generations))))

    def _generate(self, generation):
        service, transcript = self._service, Transcript()
        events = service.add(service.prepare(Generate(next(self._ids), generation)))
        while not any(event.is_terminal for event in events):
            events += service.step()
        for event in events:
            if isinstance(event, Failure):
                raise InvalidRequestError(event.message)
            transcript.record(event)
        return transcript
