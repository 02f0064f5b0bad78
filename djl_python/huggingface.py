from rollserve.worker.djl.adapter_hooks import (
    built_in_hook as register_adapter,
    built_in_hook as unregister_adapter,
    built_in_hook as update_adapter,
)
from rollserve.worker.djl.wrapped import (
    HuggingFaceService,
    huggingface_handle as handle,
    huggingface_service as _service,
)

__all__ = ["HuggingFaceService", "_service", "handle", "register_adapter", "unregister_adapter", "update_adapter"]
