"""The service for generation: any engine, behind the one tokenizer, chat template and detokenizer."""

import logging
from dataclasses import dataclass

from rollserve.engine.interface import Delta
from rollserve.errors import InvalidRequestError, StartupError
from rollserve.handlers.backend import GenerationBackend
from rollserve.protocol import Event, Failure, Generate, Generation, Invoke, Ready, Update
from rollserve.sampling import Sampling
from rollserve.worker.loop import Loop, Service
from rollserve.worker.output import Output
from rollserve.worker.prompts import Prompts
from rollserve.worker.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

_WARM_UP_ID = 0  # the front-end counts from 1


@dataclass(frozen=True)
class Prepared:
    id: int
    prompt_ids: list[int]
    sampling: Sampling
    output: Output


class GenerationService(Service):
    def __init__(self, backend: GenerationBackend, max_sequences: int) -> None:
        self.ready = Ready(max_sequences, generates=True)
        self._engine = backend.engine
        self._vocabulary = Vocabulary(backend.tokenizer)
        self._prompts = Prompts(backend, self._vocabulary.longest_token)
        self._outputs: dict[int, Output] = {}  # of the live requests

    def start(self, loop: Loop | None) -> None:
        """Takes one request all the way, so that a worker which says it is ready has produced text."""
        generation = Generation(prompt="Hello", sampling=Sampling(max_new_tokens=2), truncate=1, ignore_eos=True)
        events = self.add(self.prepare(Generate(_WARM_UP_ID, generation)))
        while self._outputs:
            events += self.step()
        if isinstance(events[-1], Failure):
            raise StartupError(f"The model loaded, but its first request failed: {events[-1].message}")

    def prepare(self, request: Generate | Invoke) -> Prepared | Failure:
        assert isinstance(request, Generate)
        generation, continues = request.generation, self._engine.limits.continues_prompt
        try:
            prompt_ids = self._prompts.token_ids(generation)
            sampling = self._prompts.sampling(generation, len(prompt_ids))
            output = Output(request.id, generation, prompt_ids, self._vocabulary, continues_prompt=continues)
        except Exception as error:
            return _failure(request.id, "Preparing the prompt", error)
        return Prepared(request.id, prompt_ids, sampling, output)

    def add(self, prepared: Prepared | Failure) -> list[Event]:
        if isinstance(prepared, Failure):
            return [prepared]
        try:
            self._engine.add(prepared.id, prepared.prompt_ids, prepared.sampling)
        except Exception as error:
            return [_failure(prepared.id, "Starting the request", error)]
        self._outputs[prepared.id] = prepared.output
        return []

    def cancel(self, rid: int) -> list[Event]:
        self._engine.abort(rid)
        return [Update(rid, finish="abort")] if self._outputs.pop(rid, None) else []

    def patience_s(self) -> float | None:
        return 0 if self._outputs else None

    def step(self) -> list[Event]:
        events: list[Event] = []
        for delta in self._engine.step():
            if delta.rid in self._outputs and (event := self._event(delta)):
                events.append(event)
                if event.is_terminal:
                    self.cancel(delta.rid)
        return events

    def close(self) -> None:
        self._engine.close()

    def _event(self, delta: Delta) -> Update | Failure | None:
        if delta.finish == "error":
            return Failure(delta.rid, delta.error)
        try:
            return self._outputs[delta.rid].update(delta)
        except Exception as error:
            return _failure(delta.rid, "Decoding the output", error)


def _failure(rid: int, activity: str, error: Exception) -> Failure:
    if isinstance(error, InvalidRequestError):
        return Failure(rid, str(error), is_invalid=True)
    logger.error("%s failed", activity, exc_info=error)
    return Failure(rid, f"{activity} failed: {type(error).__name__}: {error}")
