"""Answers requests with a model's back-end, in the test's own process."""

import json

from rollserve.protocol import Invocation
from rollserve.worker.services.backends import example_for, handle_for
from tests.support.loading import context_for, load_backend


class Answering:
    def __init__(self, source, **environ):
        context = context_for(source, **environ)
        self.model, self.backend = context.model, load_backend(context)
        self.handle = handle_for(self.backend, context.model)

    def raw(self, body, content_type=None, **headers):
        headers |= {"Content-Type": content_type} if content_type else {}
        return self.handle([Invocation(body, headers)])[0]

    def answer_example(self):
        """The reply to the body that the console offers."""
        response = self.raw(example_for(self.backend).encode(), "application/json")
        assert response.status == 200, response.body
        return json.loads(response.body)

    def __call__(self, body, content_type="application/json"):
        """The reply's JSON."""
        return json.loads(self.raw(body if isinstance(body, bytes) else json.dumps(body).encode(), content_type).body)
