from rollserve.worker.djl.api.session_manager import Session, SessionManager

__all__ = ["Session", "SessionManager"]
