from rollserve.worker.djl.adapter_hooks import (
    built_in_async_hook as register_adapter,
    built_in_async_hook as unregister_adapter,
    built_in_async_hook as update_adapter,
)
from rollserve.worker.djl.wrapped_async import VLLMHandler, vllm_handle as handle

__all__ = ["VLLMHandler", "handle", "register_adapter", "unregister_adapter", "update_adapter"]
