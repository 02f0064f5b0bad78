"""The service for generation: any engine, behind the one tokenizer, chat template and detokenizer."""

import logging
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from rollserve.engine.interface import Delta, Metered, Usage
from rollserve.errors import InvalidRequestError, StartupError
from rollserve.handlers.backend import GenerationBackend
from rollserve.logs import about
from rollserve.protocol import Chat, Event, Failure, Generate, Generation, Invoke, PromptReport, Ready, Update
from rollserve.sampling import Sampling
from rollserve.worker.loop import Loop, Service
from rollserve.worker.text.chat import render_chat
from rollserve.worker.text.grammars import Grammars, Matcher
from rollserve.worker.text.output import Output
from rollserve.worker.text.prompts import Prompts
from rollserve.worker.text.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

_COMPILE_POLL_S = 0.002
_WARM_UP_ID = 0  # The front-end's ids start at 1.


@dataclass(frozen=True)
class Prepared:
    id: int
    request_id: str
    prompt_ids: list[int]
    sampling: Sampling
    output: Output
    constraint: Future[Matcher] | None  # A grammar compiles on its own thread, so steps and arrivals never wait.


class GenerationService(Service):
    def __init__(self, backend: GenerationBackend, max_sequences: int) -> None:
        limits = backend.engine.limits
        self.ready = Ready(
            max_sequences,
            generates=True,
            resumes=limits.can_resume,
            task="text-generation" if limits.continues_prompt else "text2text-generation",
            revision=backend.revision,
            max_prompt_tokens=limits.max_prompt_tokens,
            max_total_tokens=limits.max_total_tokens,
        )
        self._engine = backend.engine
        self._meter = backend.engine if isinstance(backend.engine, Metered) else None
        self._tokenizer = backend.tokenizer
        self._vocabulary = Vocabulary(backend.tokenizer)
        self._prompts = Prompts(backend, self._vocabulary.longest_token)
        self._grammars = Grammars(backend.tokenizer, limits.vocab_size, self._prompts.eos_token_ids)
        self._compiler = ThreadPoolExecutor(1, "grammar")
        self._compiling: dict[int, Prepared] = {}
        self._running: dict[int, Prepared] = {}  # requests in the engine

    def start(self, loop: Loop | None) -> None:
        """Serves one request, so that a worker reports ready only after it has produced text."""
        generation = Generation(prompt="Hello", sampling=Sampling(max_new_tokens=2), truncate=1, ignore_eos=True)
        events = self.add(self.prepare(Generate(_WARM_UP_ID, generation)))
        while self._running:
            events += self.step()
        if isinstance(events[-1], Failure):
            raise StartupError(f"The model loaded, but its first request failed: {events[-1].message}")

    def prepare(self, request: Generate | Invoke) -> Prepared | Event:
        assert isinstance(request, Generate)
        try:
            return self._prepare(request)
        except Exception as error:
            return _failure(request, "Preparing the prompt", error)

    def add(self, prepared: Prepared | Event) -> list[Event]:
        if not isinstance(prepared, Prepared):
            return [prepared]
        if prepared.constraint and not prepared.constraint.done():
            self._compiling[prepared.id] = prepared
            return []
        try:
            constraint = prepared.constraint.result() if prepared.constraint else None
            self._engine.add(prepared.id, prepared.prompt_ids, prepared.sampling, constraint)
        except Exception as error:
            return [_failure(prepared, "Starting the request", error)]
        self._running[prepared.id] = prepared
        return []

    def cancel(self, rid: int) -> list[Event]:
        self._engine.abort(rid)
        if (waiting := self._compiling.pop(rid, None)) and waiting.constraint:
            waiting.constraint.cancel()
        return [Update(rid, finish="abort")] if waiting or self._running.pop(rid, None) else []

    def poll_timeout_s(self) -> float | None:
        return 0 if self._running else _COMPILE_POLL_S if self._compiling else None

    def step(self) -> list[Event]:
        compiling, self._compiling = self._compiling, {}
        events = [event for prepared in compiling.values() for event in self.add(prepared)]
        for delta in self._engine.step() if self._running else ():
            if delta.rid in self._running and (event := self._event(delta)):
                events.append(event)
                if event.is_terminal:
                    self.cancel(delta.rid)
        return events

    def usage(self) -> Usage | None:
        return self._meter.usage() if self._meter else None

    def close(self) -> None:
        self._compiler.shutdown(wait=False, cancel_futures=True)
        self._engine.close()

    def _prepare(self, request: Generate) -> Prepared | Update:
        rid, generation = request.id, request.generation
        prompt, grammar, parser = generation.prompt, generation.grammar, None
        if generation.only_tokenize:
            spans = self._prompts.spans(str(prompt), generation.truncate)
            return Update(rid, prompt=PromptReport(len(spans), spans=spans), finish="length")
        if isinstance(prompt, Chat):
            chat = render_chat(prompt, self._tokenizer)
            prompt, grammar, parser = chat.text, chat.grammar or grammar, chat.parser
        prompt_ids = self._prompts.token_ids(prompt, generation.truncate, is_chat=isinstance(generation.prompt, Chat))
        continues = self._engine.limits.continues_prompt
        return Prepared(
            rid,
            request.request_id,
            *self._prompts.resumed(prompt_ids, self._prompts.sampling(generation, len(prompt_ids)), generation.resumed),
            Output(rid, generation, prompt_ids, self._vocabulary, continues_prompt=continues, parser=parser),
            self._compiler.submit(self._grammars.compile, grammar) if grammar else None,
        )

    def _event(self, delta: Delta) -> Update | Failure | None:
        request = self._running[delta.rid]
        if delta.finish == "error":
            with about(request.request_id):
                logger.warning("the engine gave up on the request: %s", delta.error)
            return Failure(delta.rid, delta.error)
        try:
            return request.output.update(delta)
        except Exception as error:
            return _failure(request, "Decoding the output", error)


def _failure(request: Generate | Prepared, activity: str, error: Exception) -> Failure:
    if isinstance(error, InvalidRequestError):
        return Failure(request.id, str(error), is_invalid=True)
    with about(request.request_id):
        logger.error("%s failed", activity, exc_info=error)
    return Failure(request.id, f"{activity} failed: {type(error).__name__}: {error}")
