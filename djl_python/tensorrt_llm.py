from rollserve.worker.djl.wrapped import TRTLLMService, trtllm_handle as handle

__all__ = ["TRTLLMService", "handle"]
