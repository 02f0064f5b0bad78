"""The `context` argument of a hook, with the names that the toolkit's model server gave it."""

import logging
from typing import Any

from rollserve import __version__
from rollserve.handlers.backend import LoadContext, Response
from rollserve.protocol import Invocation

logger = logging.getLogger(__name__)


class Metrics:
    """Writes metrics to the log."""

    def add_metric(
        self, name: str, value: float, idx: int | None = None, unit: str = "", dimensions: Any = None
    ) -> None:
        logger.info("metric %s: %s %s", name, value, unit)

    def add_time(
        self, name: str, value: float, idx: int | None = None, unit: str = "ms", dimensions: Any = None
    ) -> None:
        self.add_metric(name, value, idx, unit)

    add_counter = add_size = add_percent = add_metric


class Context:
    """All requests share one object, as model_fn may keep it. Index 0 is the current request."""

    def __init__(self, load: LoadContext, model_dir: str) -> None:
        self.model_name = load.model.name
        self.manifest = {"model": {"modelName": load.model.name}}
        self.system_properties = {
            "model_dir": model_dir,
            "gpu_id": 0 if load.placement.gpus else None,
            "batch_size": 1,
            "server_name": "rollserve",
            "server_version": __version__,
        }
        self.metrics = Metrics()
        self.request_processor = [self]
        self.begin(Invocation(b""), Response())

    def begin(self, invocation: Invocation, response: Response) -> None:
        """Makes this the current request. The hooks set the status and the headers of `response`."""
        self._invocation, self._response = invocation, response

    def get_request_id(self, idx: int = 0) -> str:
        return self._invocation.request_id

    def get_request_header(self, idx: int, key: str) -> str | None:
        return self._invocation.header(key)

    def get_all_request_header(self, idx: int = 0) -> dict[str, str]:
        return self._invocation.headers

    def get_request_property(self, key: str) -> str | None:
        return self._invocation.header(key)

    get_request_properties = get_all_request_header

    def set_response_header(self, idx: int, key: str, value: object) -> None:
        self._response.headers[str(key)] = str(value)

    def set_response_content_type(self, idx: int, value: str) -> None:
        self.set_response_header(idx, "Content-Type", value)

    def set_response_status(self, code: int = 200, phrase: str = "", idx: int = 0) -> None:
        self._response.status, self._response.reason = int(code), str(phrase)
