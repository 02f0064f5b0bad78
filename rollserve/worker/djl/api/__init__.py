"""The classes and functions that user code imports from `djl_python`."""


def missing_name(name: str) -> object:
    """The `__getattr__` of `djl_python`, which explains why some of DJL's names are absent."""
    if name in ("Session", "SessionManager"):
        raise ImportError(f"djl_python.{name}: rollserve has no stateful sessions. Keep that state in the client.")
    raise AttributeError(f"module 'djl_python' has no attribute {name!r}")
