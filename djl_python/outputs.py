from rollserve.worker.djl.api.outputs import Output

__all__ = ["Output"]
