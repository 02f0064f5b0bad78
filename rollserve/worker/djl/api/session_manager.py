"""Sessions as handlers see them. These can also hold arrays, which the front-end does without."""

from typing import Any

from rollserve import sessions


class Session(sessions.Session):
    def get_as_numpy(self, key: str, shape: Any, dtype: Any = "float32", create: bool = False) -> Any:
        import numpy as np  # late, since the model's requirements may pin it

        return np.memmap(self._path(key), dtype, "w+" if create else "r+", shape=shape)


class SessionManager(sessions.SessionManager):
    _session_class = Session
