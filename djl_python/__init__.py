"""The modules that DJL Serving's model.py files import. Each only re-exports names from `rollserve`."""

from rollserve.worker.djl.api.inputs import Input
from rollserve.worker.djl.api.outputs import Output
from rollserve.worker.djl.api.pair_list import PairList
from rollserve.worker.djl.api.session_manager import Session, SessionManager

__all__ = ["Input", "Output", "PairList", "Session", "SessionManager"]
__version__ = "0.36.0"  # the newest release of DJL whose names are here
