from rollserve.worker.djl.wrapped import HuggingFaceService, huggingface_handle as handle

__all__ = ["HuggingFaceService", "handle"]
