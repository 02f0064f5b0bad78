"""The huggingface entrypoint, for a model.py that wraps it in its own `handle`."""

from djl_python._runtime.wrapped import WrappedEntrypoint


class HuggingFaceService(WrappedEntrypoint):
    entrypoint = "huggingface"


handle = HuggingFaceService().handle
