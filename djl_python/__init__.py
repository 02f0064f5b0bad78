"""What DJL Serving's model.py files import, on top of rollserve."""

from djl_python.inputs import Input
from djl_python.outputs import Output
from djl_python.pair_list import PairList

__all__ = ["Input", "Output", "PairList"]


def __getattr__(name: str) -> object:
    if name in ("Session", "SessionManager"):
        raise ImportError(f"djl_python.{name}: rollserve has no stateful sessions. Keep that state in the client.")
    raise AttributeError(f"module 'djl_python' has no attribute {name!r}")
