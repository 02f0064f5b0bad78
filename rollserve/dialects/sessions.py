"""Opens, checks and closes SageMaker's stateful sessions, as DJL's built-in handler does."""

import functools

import msgspec

from rollserve import sessions
from rollserve.bodies.payloads import JSON, Payload
from rollserve.config.model import ModelSettings
from rollserve.errors import InvalidRequestError, RequestError
from rollserve.sessions import SessionManager

_LONGEST_BODY = 4096
_REMEDY = 'Open one with {"requestType": "NEW_SESSION"}.'


def request_type(payload: Payload) -> object:
    """Returns None for any body but a request to open or close a session."""
    if len(payload.body) > _LONGEST_BODY or b"requestType" not in payload.body or payload.media_type != JSON:
        return None
    (_, body), *others = payload.records()
    is_inference = others or not isinstance(body, dict) or body.keys() & {"prompt", "inputs", "messages"}
    return None if is_inference else body.get("requestType")


def check(session_id: str | None, settings: ModelSettings) -> None:
    """A session holds nothing of a built-in model's, so its requests need only a valid id."""
    if not settings.has_sessions or session_id in (None, "", sessions.NEW_SESSION):
        return
    try:
        session = _manager(settings).get_session(session_id)
    except ValueError as error:
        raise InvalidRequestError(f"{error}. {_REMEDY}") from None
    if session is None:
        raise InvalidRequestError(f"The session {session_id} has expired (option.sessions_expiration). {_REMEDY}")


def answer(kind: object, session_id: str | None, settings: ModelSettings) -> tuple[bytes, dict[str, str]]:
    """Returns the body and the headers of the reply. This writes to the disk."""
    if not settings.has_sessions:
        raise InvalidRequestError("Stateful sessions are off. Set option.enable_stateful_sessions=true.")
    manager = _manager(settings)
    try:
        if kind == sessions.NEW_SESSION:
            session = manager.create_session()
            headers = dict.fromkeys((sessions.SESSION_HEADER, sessions.NEW_SESSION_HEADER), session.header_value)
            return _result(f"Session {session.session_id} created", headers)
        if kind == "CLOSE" and session_id:
            manager.close_session(session_id)
            return _result(f"Session {session_id} closed", {sessions.CLOSED_SESSION_HEADER: session_id})
    except ValueError as error:
        raise InvalidRequestError(f"{error}. It may be closed already.") from None
    except OSError as error:
        raise RequestError(f"Cannot store a session: {error.strerror}. Check option.sessions_path.") from error
    raise InvalidRequestError(f"requestType must be NEW_SESSION, or CLOSE with the header {sessions.SESSION_HEADER}.")


def _result(text: str, headers: dict[str, str]) -> tuple[bytes, dict[str, str]]:
    return msgspec.json.encode({"result": text}), {"Content-Type": JSON, **headers}


def _manager(settings: ModelSettings) -> SessionManager:
    return _manager_of(settings.sessions_path, settings.sessions_expiration_s)


@functools.cache
def _manager_of(path: str | None, expiration_s: int) -> SessionManager:
    return SessionManager({"sessions_path": path, "sessions_expiration": expiration_s})
