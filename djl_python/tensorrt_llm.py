"""The trtllm entrypoint, for a model.py that wraps it in its own `handle`."""

from djl_python._runtime.wrapped import WrappedEntrypoint


class TRTLLMService(WrappedEntrypoint):
    entrypoint = "trtllm"


handle = TRTLLMService().handle
