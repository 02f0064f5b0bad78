"""The serving loop for generation: take in what has arrived, step the engine, send one frame."""

import gc
import logging
import queue
from collections.abc import Callable
from dataclasses import dataclass

from rollserve.engine.interface import Delta
from rollserve.errors import InvalidRequestError, StartupError
from rollserve.handlers.backend import Backend
from rollserve.protocol import Cancel, Failure, Generate, Generation, Step, Update
from rollserve.sampling import Sampling
from rollserve.worker.output import Output
from rollserve.worker.prompts import Prompts
from rollserve.worker.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

_WARM_UP_ID = 0  # the front-end counts from 1


@dataclass(frozen=True)
class _Prepared:
    id: int
    prompt_ids: list[int]
    sampling: Sampling
    output: Output


class GenerationLoop:
    def __init__(self, backend: Backend, send: Callable[[Step], None]) -> None:
        self._engine = backend.engine
        self._send = send
        self._vocabulary = Vocabulary(backend.tokenizer)
        self._prompts = Prompts(backend, self._vocabulary.longest_token)
        self._inbox: queue.SimpleQueue[_Prepared | Failure | Cancel | None] = queue.SimpleQueue()
        self._outputs: dict[int, Output] = {}  # of the live requests

    def warm_up(self) -> None:
        """Takes one request all the way, so that a worker which says it is ready has produced text."""
        generation = Generation(prompt="Hello", sampling=Sampling(max_new_tokens=2), truncate=1, ignore_eos=True)
        events = self._admit(self._prepare(Generate(_WARM_UP_ID, generation)))
        while self._outputs:
            events += self._step()
        if isinstance(events[-1], Failure):
            raise StartupError(f"The model loaded, but its first request failed: {events[-1].message}")
        gc.collect()
        gc.freeze()  # or each full collection would walk all of torch and transformers in mid-stream

    def receive(self, message: Generate | Cancel | None) -> None:
        """Called from another thread, so that tokenizing a long prompt does not hold up the running streams."""
        self._inbox.put(self._prepare(message) if isinstance(message, Generate) else message)

    def run(self) -> None:
        """Serves until it receives None."""
        while True:
            events: list[Update | Failure] = []
            while not (self._outputs or events) or not self._inbox.empty():
                if (item := self._inbox.get()) is None:
                    return
                events += self._admit(item)
            if self._outputs:
                events += self._step()
            self._send(Step(events))  # even if empty: it shows the front-end that we are making progress

    def _prepare(self, message: Generate) -> _Prepared | Failure:
        generation, continues = message.generation, self._engine.limits.continues_prompt
        try:
            prompt_ids = self._prompts.token_ids(generation)
            sampling = self._prompts.sampling(generation, len(prompt_ids))
            output = Output(message.id, generation, prompt_ids, self._vocabulary, continues_prompt=continues)
        except Exception as error:
            return _failure(message.id, "Preparing the prompt", error)
        return _Prepared(message.id, prompt_ids, sampling, output)

    def _admit(self, item: _Prepared | Failure | Cancel) -> list[Update | Failure]:
        if isinstance(item, Failure):
            return [item]
        if isinstance(item, Cancel):
            return [Update(item.id, finish="abort")] if self._end(item.id) else []
        try:
            self._engine.add(item.id, item.prompt_ids, item.sampling)
        except Exception as error:
            return [_failure(item.id, "Starting the request", error)]
        self._outputs[item.id] = item.output
        return []

    def _step(self) -> list[Update | Failure]:
        events = []
        for delta in self._engine.step():
            if delta.rid in self._outputs and (event := self._event(delta)):
                events.append(event)
                if isinstance(event, Failure) or event.finish:
                    self._end(delta.rid)
        return events

    def _event(self, delta: Delta) -> Update | Failure | None:
        if delta.finish == "error":
            return Failure(delta.rid, delta.error)
        try:
            return self._outputs[delta.rid].update(delta)
        except Exception as error:
            return _failure(delta.rid, "Decoding the output", error)

    def _end(self, rid: int) -> bool:
        """Whether the request was still live."""
        self._engine.abort(rid)
        return self._outputs.pop(rid, None) is not None


def _failure(rid: int, activity: str, error: Exception) -> Failure:
    if isinstance(error, InvalidRequestError):
        return Failure(rid, str(error), is_invalid=True)
    logger.error("%s failed", activity, exc_info=error)
    return Failure(rid, f"{activity} failed: {type(error).__name__}: {error}")
