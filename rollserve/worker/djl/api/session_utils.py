"""Opens and closes stateful sessions for an async handler. Each `request` is a pair of the manager and the Input."""

from typing import Any

from rollserve.sessions import CLOSED_SESSION_HEADER, SESSION_HEADER, Session, SessionManager
from rollserve.worker.djl.api.async_utils import create_non_stream_output
from rollserve.worker.djl.api.inputs import Input
from rollserve.worker.djl.api.outputs import Output


async def create_session(request: tuple[SessionManager, Input]) -> dict[str, Any]:
    try:
        session = request[0].create_session()
    except OSError as error:
        return {"error": f"Failed to create session: {error}", "code": 424}
    result = f"Session {session.session_id} created"
    return {"data": {"result": result}, "properties": {SESSION_HEADER: session.header_value}}


async def close_session(request: tuple[SessionManager, Input]) -> dict[str, Any]:
    manager, inputs = request
    session_id = inputs.get_property(SESSION_HEADER)
    try:
        manager.close_session(session_id)
    except (ValueError, OSError) as error:
        return {"error": f"Failed to close session: {error}", "code": 424}
    return {"data": {"result": f"Session {session_id} closed"}, "properties": {CLOSED_SESSION_HEADER: session_id}}


def get_session(session_manager: SessionManager | None, request: Input) -> Session | None:
    session_id = request.get_property(SESSION_HEADER)
    if session_manager is None and session_id is not None:
        raise RuntimeError(f"Stateful sessions are off, so the request may not have the header {SESSION_HEADER}.")
    return session_manager.get_session(session_id) if session_manager else None


def session_non_stream_output_formatter(response: dict[str, Any], **_: Any) -> Output:
    return create_non_stream_output(
        response.get("data", ""), response.get("properties"), response.get("error"), response.get("code")
    )
