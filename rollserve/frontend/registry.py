"""The loaded models, and which of them a request means."""

import itertools
from collections.abc import Sequence

from rollserve.errors import AmbiguousModelError, ModelNotFoundError, UnavailableError
from rollserve.frontend.pool import Pool


class Registry:
    def __init__(self, pools: Sequence[Pool]) -> None:
        self.pools = list(pools)
        self._turns = {pool.model.name: itertools.count() for pool in pools}

    def find(self, name: str | None, version: str | None = None) -> Pool:
        """Without a name, the only model there is. Without a version, each healthy version in turn."""
        if not self.pools:
            raise UnavailableError("No model is loaded, because load_models is NONE.")
        if name is None and len(self._turns) > 1:
            raise AmbiguousModelError(
                f"Several models are loaded: {self._labels()}. Name one with /predictions/NAME, the model_name "
                "query parameter or header, or the `model` field on /v1."
            )
        named = [pool for pool in self.pools if name in (None, pool.model.name)]
        matches = [pool for pool in named if version in (None, pool.model.version)]
        if not matches:
            wanted = ":".join(filter(None, [name, version]))
            raise ModelNotFoundError(f"There is no model {wanted[:200]!r}. The loaded models are: {self._labels()}.")
        matches = [pool for pool in matches if pool.health.status == "Healthy"] or matches
        return matches[next(self._turns[matches[0].model.name]) % len(matches)]

    def find_openai(self, model: str | None) -> Pool:
        """By name, name:version or Hub id. With one model any value will do, so that clients need no change."""
        if model in self._turns:
            return self.find(model)
        for pool in self.pools:
            if model and model in (pool.model.label, pool.model.settings.model_id):
                return pool
        return self.find(None if len(self._turns) == 1 else model)

    def _labels(self) -> str:
        return ", ".join(pool.model.label for pool in self.pools)
