from rollserve.worker.djl.wrapped import TransformersNeuronXService, neuronx_handle as handle

__all__ = ["TransformersNeuronXService", "handle"]
