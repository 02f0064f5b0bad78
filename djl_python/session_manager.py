from rollserve.sessions import Session, SessionManager

__all__ = ["Session", "SessionManager"]
