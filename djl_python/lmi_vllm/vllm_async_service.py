from rollserve.worker.djl.wrapped_async import VLLMHandler, vllm_handle as handle

__all__ = ["VLLMHandler", "handle"]
