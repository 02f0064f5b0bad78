from rollserve.worker.djl.wrapped import SklearnHandler, sklearn_handle as handle

__all__ = ["SklearnHandler", "handle"]
