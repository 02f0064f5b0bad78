from rollserve.worker.djl.api.inputs import Input

__all__ = ["Input"]
