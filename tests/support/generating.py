"""Answers a request to /invocations in the test's own process, with the dialects and the service of a real server."""

import itertools
import json
import time
from dataclasses import replace

from rollserve.bodies.payloads import Payload
from rollserve.config.adapters import Adapter
from rollserve.dialects import invocations
from rollserve.dialects.transcript import Transcript
from rollserve.errors import InvalidRequestError
from rollserve.protocol import Failure, Generate
from rollserve.worker.services.generation import GenerationService
from tests.support.loading import context_for, load_backend


class Generating:
    def __init__(self, folder=None, *, context=None, **environ):
        context = context or context_for(folder, **environ)
        self.backend, self._adapter = load_backend(context), None
        self._service = GenerationService(self.backend, context.model.settings)
        self.ready = self._service.ready
        self.model = replace(context.model, generation_defaults=self.ready.generation_defaults)
        self._ids = itertools.count(1)

    def parse(self, body):
        return invocations.parse(Payload(json.dumps(body).encode()), None, self.model)

    def use_adapter(self, folder):
        self._adapter = Adapter.at(folder.name, str(folder), folder)

    def close(self):
        self._service.close()

    def __call__(self, body):
        call = self.parse(body)
        return json.loads(call.body([self.run([generation])[0] for generation in call.generations]))

    def together(self, bodies):
        """Answers requests of one sequence each in one batch."""
        calls = list(map(self.parse, bodies))
        transcripts = self.run([call.generations[0] for call in calls])
        return [json.loads(call.body([transcript])) for call, transcript in zip(calls, transcripts, strict=True)]

    def run(self, generations):
        service, events = self._service, []
        requests = [Generate(next(self._ids), generation, adapter=self._adapter) for generation in generations]
        for request in requests:
            events += service.add(service.prepare(request))
        while sum(event.is_terminal for event in events) < len(requests):
            time.sleep(service.poll_timeout_s() or 0)
            events += service.step()
        transcripts = {request.id: Transcript() for request in requests}
        for event in events:
            if isinstance(event, Failure):
                raise InvalidRequestError(event.message)
            transcripts[event.id].record(event)
        return list(transcripts.values())
