"""A built-in entrypoint as one of DJL's service classes, which a model.py calls from its own `handle`."""

import dataclasses
import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any, ClassVar

from rollserve.config.entries import Entry, fold
from rollserve.config.model import ModelConfig, ModelSettings, resolve_model
from rollserve.handlers.backend import GenerationBackend, Handle, LoadContext
from rollserve.handlers.choice import plan_backend
from rollserve.handlers.staging import Staging, with_local_weights
from rollserve.host import usable_cpus
from rollserve.protocol import Event, Failure, Placement, Reply
from rollserve.worker.djl import calls, estimators
from rollserve.worker.djl.api.inputs import Input
from rollserve.worker.djl.api.outputs import Output
from rollserve.worker.djl.formatted import FormattedGeneration, formatted_handle
from rollserve.worker.djl.formatters import Formatters
from rollserve.worker.djl.tabular import plan_tabular


@dataclass
class WorkerState:
    """DJL's service classes take no arguments, so they share this state with the worker."""

    context: LoadContext | None = None
    module: ModuleType | None = None
    rolling_batch: FormattedGeneration | None = None  # If a service has loaded one, `handle` is called at each step.


worker_state = WorkerState()


class WrappedEntrypoint:
    entrypoint: ClassVar[str | None] = None

    def __init__(self) -> None:
        self.initialized = False
        self.settings: ModelSettings | None = None
        self.tokenizer: Any = None
        self.model_config: Any = None
        self.model: Any = None  # This and hf_pipeline stay None with a rolling batch.
        self.hf_pipeline: Any = None
        self.rolling_batch: FormattedGeneration | None = None
        self._handle: Handle | None = None
        self._ids = itertools.count(1)
        self._live: list[int] = []  # in the order of the batch

    def initialize(self, properties: Mapping[str, Any]) -> None:
        context = with_local_weights(_context_for(properties), Staging())
        self.settings, given = context.model.settings, properties.get("output_formatter")
        formatters = Formatters.of(worker_state.module, context.model.settings, given if callable(given) else None)
        model = context.model.with_settings(entrypoint=self.entrypoint) if self.entrypoint else context.model
        backend = plan_backend(
            dataclasses.replace(context, model=model, needs_transformers="a handler has the model")
        ).load()
        if isinstance(backend, GenerationBackend):
            self.tokenizer, self.model_config = backend.for_user_code()
            self.rolling_batch = FormattedGeneration(backend, formatters, context)
            self.rolling_batch.start()
            worker_state.rolling_batch = self.rolling_batch
        else:
            self.hf_pipeline = getattr(backend, "pipeline", None)
            self.model, self.tokenizer = (getattr(self.hf_pipeline, name, None) for name in ("model", "tokenizer"))
            self.model_config = getattr(self.model, "config", None)
            self._handle = formatted_handle(backend, formatters, context)
        self.initialized = True

    def inference(self, inputs: Input) -> Output:
        """With a rolling batch, this runs one step, or serves an unbatched request to its end."""
        if self._handle:
            return _answer(self._handle, inputs)
        if not self.rolling_batch:
            raise RuntimeError(f"Call {type(self).__name__}.initialize(properties) before inference().")
        return self._step(self.rolling_batch, inputs) if inputs.is_batch() else self._finish(self.rolling_batch, inputs)

    def handle(self, inputs: Input) -> Output | None:
        if not self.initialized:
            self.initialize(inputs.get_properties())
        return None if inputs.is_empty() else self.inference(inputs)

    def _step(self, service: FormattedGeneration, inputs: Input) -> Output:
        if inputs.get_property("reset_rollingbatch"):
            while self._live:
                service.cancel(self._live.pop())
        events: list[Event] = []
        for position, request in enumerate(inputs.get_batches()):
            if position == len(self._live):
                self._live.append(next(self._ids))
                events += service.add_input(self._live[-1], request)
            if request.get_property("cancelled"):
                events += service.cancel(self._live[position])
        if service.poll_timeout_s() is not None:
            events += service.step()
        output = Output()
        for position, rid in enumerate(list(self._live)):
            step, headers = merge_events([event for event in events if event.id == rid])
            output.add(Output.binary_encode(step), "data", position)
            output.properties.update((f"batch_{position}_{name}", value) for name, value in headers.items())
            if step["last"]:
                self._live.remove(rid)
        return output

    def _finish(self, service: FormattedGeneration, request: Input) -> Output:
        if self._live:
            raise RuntimeError("inference() was given a lone request in the middle of a rolling batch.")
        events = service.add_input(next(self._ids), request)
        while service.poll_timeout_s() is not None:
            events += service.step()
        step, headers = merge_events(events)
        output = Output().error(step["error"], step["code"]) if "error" in step else Output().add(step["data"])
        output.properties.update(headers)
        return output


class HuggingFaceService(WrappedEntrypoint):
    entrypoint = "huggingface"


class TRTLLMService(WrappedEntrypoint):
    entrypoint = "trtllm"


class TransformersNeuronXService(WrappedEntrypoint):
    entrypoint = "neuronx"


class TabularHandler(WrappedEntrypoint):
    def __init__(self, framework: estimators.Framework) -> None:
        super().__init__()
        self._framework = framework

    def initialize(self, properties: Mapping[str, Any]) -> None:
        self._handle = plan_tabular(self._framework, worker_state.module, _context_for(properties))().handle
        self.initialized = True


class SklearnHandler(TabularHandler):
    def __init__(self) -> None:
        super().__init__(estimators.SKLEARN)


class XGBoostHandler(TabularHandler):
    def __init__(self) -> None:
        super().__init__(estimators.XGBOOST)


huggingface_service = HuggingFaceService()
huggingface_handle = huggingface_service.handle
trtllm_handle = TRTLLMService().handle
neuronx_handle = TransformersNeuronXService().handle
sklearn_handle = SklearnHandler().handle
xgboost_handle = XGBoostHandler().handle


def merge_events(events: list[Event]) -> tuple[dict[str, Any], dict[str, str]]:
    """Merges one request's events into binary_encode()'s fields and the headers."""
    replies = [event for event in events if isinstance(event, Reply)]
    step: dict[str, Any] = {"data": b"".join(reply.body for reply in replies).decode(), "last": False}
    if events and events[-1].is_terminal:
        step["last"] = True
        if isinstance(events[-1], Failure):
            step |= {"code": 424, "error": events[-1].message}
        elif replies[-1].status >= 300:
            step |= {"code": replies[-1].status, "error": step["data"]}
    return step, replies[0].headers if replies else {}


def _answer(handle: Handle, inputs: Input) -> Output:
    responses = handle([calls.to_invocation(request) for request in inputs.get_batches()])
    if not inputs.is_batch():
        (response,) = responses
        output = Output(response.status)
        output.properties.update(response.headers)
        body = response.body
        return output.add(body, "data") if isinstance(body, bytes) else output.add_stream_content(body, None)
    output = calls.BatchOutput([response.status for response in responses])
    for index, response in enumerate(responses):
        output.add(response.body if isinstance(response.body, bytes) else b"".join(response.body), "data", index)
        output.properties.update((f"batch_{index}_{name}", value) for name, value in response.headers.items())
    return output


def _context_for(properties: Mapping[str, Any]) -> LoadContext:
    """The handler may have changed the properties since the warm-up call, so they are read anew."""
    unprefixed = {fold(key.name) for key in ModelSettings.keys().values() if not key.name.startswith("option.")}
    entries = [
        Entry(name if fold(name) in unprefixed else f"option.{name}", str(value), "the handler's properties")
        for name, value in properties.items()
        if isinstance(value, str | int | float)
    ]
    folder = properties.get("model_dir")
    if outer := worker_state.context:
        model = dataclasses.replace(outer.model, folder=folder or outer.model.folder, settings=resolve_model(entries))
        return dataclasses.replace(outer, model=model)
    model = ModelConfig("model", None, folder, resolve_model(entries))
    return LoadContext(model, Placement((), usable_cpus(), 1.0), lambda _: None)
