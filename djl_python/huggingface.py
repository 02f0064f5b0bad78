from rollserve.worker.djl.wrapped import (
    HuggingFaceService,
    huggingface_handle as handle,
    huggingface_service as _service,
)

__all__ = ["HuggingFaceService", "_service", "handle"]
