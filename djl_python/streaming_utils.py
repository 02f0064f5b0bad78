from rollserve.worker.djl.api.streaming_utils import StreamingUtils

__all__ = ["StreamingUtils"]
