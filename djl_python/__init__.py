"""The modules that DJL Serving's model.py files import. Each only re-exports names from `rollserve.worker.djl`."""

from rollserve.worker.djl.api import missing_name as __getattr__  # noqa: F401
from rollserve.worker.djl.api.inputs import Input
from rollserve.worker.djl.api.outputs import Output
from rollserve.worker.djl.api.pair_list import PairList

__all__ = ["Input", "Output", "PairList"]
