"""The neuronx entrypoint, for a model.py that wraps it in its own `handle`."""

from djl_python._runtime.wrapped import WrappedEntrypoint


class TransformersNeuronXService(WrappedEntrypoint):
    entrypoint = "neuronx"


handle = TransformersNeuronXService().handle
