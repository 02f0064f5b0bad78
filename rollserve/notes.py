"""How planning tells its caller what it has decided so far."""

import logging

logger = logging.getLogger(__name__)


class Notes:
    """A worker logs these notes. `rollserve check` overrides `ok`, and reports a failure under the current topic."""

    topic = ""

    def begin(self, topic: str) -> None:
        self.topic = topic

    def ok(self, message: str) -> None:
        logger.info("%s: %s", self.topic, message)
