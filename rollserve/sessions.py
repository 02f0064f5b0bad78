"""SageMaker's stateful sessions. Each is a folder, so every process sees the sessions that any other has made."""

import os
import pickle
import re
import shutil
import tempfile
import time
import uuid
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

SESSION_HEADER = "X-Amzn-SageMaker-Session-Id"
NEW_SESSION_HEADER = "X-Amzn-SageMaker-New-Session-Id"
CLOSED_SESSION_HEADER = "X-Amzn-SageMaker-Closed-Session-Id"
NEW_SESSION = "NEW_SESSION"
DEFAULT_EXPIRATION_S = 1200

_ID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_EXPIRATION_KEY = ".expiration_ts"


class Session:
    """A store of values, with one pickle file for each key. The names are those of DJL's class."""

    def __init__(self, session_id: str, session_root: str, expiration_ts: float | None = None) -> None:
        self.session_id = session_id
        self.files_path = str(Path(session_root, session_id))
        self.expiration_ts: float | None = self.get(_EXPIRATION_KEY) if expiration_ts is None else expiration_ts

    @property
    def has_expired(self) -> bool:
        return self.expiration_ts is not None and time.time() > self.expiration_ts

    @property
    def header_value(self) -> str:
        """How SageMaker is told of a new session."""
        expires = datetime.fromtimestamp(self.expiration_ts or 0, UTC)
        return f"{self.session_id}; Expires={expires:%Y-%m-%dT%H:%M:%SZ}"

    def put(self, key: str, value: Any) -> None:
        """The file is replaced in one step, so another worker reads either the old value or the new one."""
        draft = self._path(f".{uuid.uuid4()}")
        draft.write_bytes(pickle.dumps(value))
        draft.replace(self._path(key))

    def get(self, key: str, d: Any = None) -> Any:
        try:
            return pickle.loads(self._path(key).read_bytes())
        except (FileNotFoundError, IsADirectoryError):
            return d

    def remove(self) -> bool:
        """Of several processes that close a session at once, only one can rename its folder."""
        try:
            closed = Path(self.files_path).rename(f"{self.files_path}.closed")
        except FileNotFoundError:
            raise ValueError(f"session not found: {self.session_id}") from None
        shutil.rmtree(closed, ignore_errors=True)
        return True

    def _path(self, key: str) -> Path:
        return Path(self.files_path, key.replace("/", "-"))


class SessionManager:
    """`properties` are a handler's: the model's settings, without their `option.` prefix."""

    _session_class = Session

    def __init__(self, properties: Mapping[str, Any]) -> None:
        self.expiration = int(properties.get("sessions_expiration") or DEFAULT_EXPIRATION_S)
        self.sessions_path = str(properties.get("sessions_path") or _default_folder())
        self._seen: dict[str, Session] = {}

    @property
    def sessions(self) -> dict[str, Session]:
        """A session's expiry never changes, so it is read only once."""
        names = (folder.name for folder in Path(self.sessions_path).glob("*"))
        seen = {name: self._seen.get(name) or self._load(name) for name in names}
        self._seen = {name: session for name, session in seen.items() if session and session.expiration_ts}
        return self._seen

    def create_session(self) -> Session:
        for expired in (session for session in self.sessions.values() if session.has_expired):
            shutil.rmtree(expired.files_path, ignore_errors=True)
        session = self._session_class(str(uuid.uuid4()), self.sessions_path, time.time() + self.expiration)
        Path(session.files_path).mkdir(mode=0o700, parents=True)
        session.put(_EXPIRATION_KEY, session.expiration_ts)
        return session

    def get_session(self, session_id: str | None) -> Session | None:
        """Returns None for no id, NEW_SESSION or an expired session. Raises ValueError for an unknown one."""
        if not session_id or session_id == NEW_SESSION:
            return None
        session = self._find(session_id)
        return None if session.has_expired else session

    def close_session(self, session_id: str | None) -> None:
        if not session_id:
            raise ValueError(f"invalid session_id: {session_id}")
        self._find(session_id).remove()

    def _find(self, session_id: str) -> Session:
        if session := self._load(session_id):
            return session
        raise ValueError(f"session not found: {session_id[:100]}")

    def _load(self, session_id: str) -> Session | None:
        """The id comes from a client, and anyone may write to /dev/shm. Only our own folders are unpickled."""
        try:
            is_ours = _ID.fullmatch(session_id) and Path(self.sessions_path, session_id).lstat().st_uid == os.geteuid()
        except OSError:
            return None
        return self._session_class(session_id, self.sessions_path) if is_ours else None


def _default_folder() -> Path:
    return Path("/dev/shm" if os.access("/dev/shm", os.W_OK) else tempfile.gettempdir(), "djl_sessions")
