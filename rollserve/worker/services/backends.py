"""Chooses the service for a loaded back-end. Services that need numpy are imported late, so a model can pin it."""

from rollserve.config.model import ModelConfig
from rollserve.handlers import examples
from rollserve.handlers.backend import Backend, GenerationBackend, Handle, HandlerBackend, PipelineBackend
from rollserve.handlers.huggingface.translators import JvmBackend
from rollserve.worker.loop import Service
from rollserve.worker.services.batching import BatchService
from rollserve.worker.services.encoding import EncodingService, Respond


def service_for(backend: Backend, model: ModelConfig) -> Service:
    if isinstance(backend, GenerationBackend):
        from rollserve.worker.services.generation import GenerationService

        return GenerationService(backend, model.settings)
    task = getattr(backend, "task", None)
    service: Service
    if backend.step_tokens:
        service = EncodingService(_steps_for(backend, model), backend.step_tokens, model.settings, task)
    else:
        service = BatchService(handle_for(backend, model), model.settings, task)
    service.ready.facts = getattr(backend, "facts", {})
    service.ready.example = example_for(backend)
    return service


def example_for(backend: PipelineBackend | HandlerBackend) -> str | None:
    if isinstance(backend, HandlerBackend):
        return backend.example
    return examples.for_task(backend.task, backend.pipeline, is_jvm=isinstance(backend, JvmBackend))


def handle_for(backend: Backend, model: ModelConfig) -> Handle:
    if isinstance(backend, HandlerBackend):
        return backend.handle
    assert isinstance(backend, PipelineBackend)
    from rollserve.worker.services.predictions import Predictions

    return Predictions(backend, model.settings).handle


def _steps_for(backend: PipelineBackend | HandlerBackend, model: ModelConfig) -> Respond:
    if isinstance(backend, HandlerBackend):
        assert backend.steps
        return backend.steps
    from rollserve.worker.services.predictions import Predictions

    return Predictions(backend, model.settings).steps
