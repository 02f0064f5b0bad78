"""The service for generation: any engine, behind the one tokenizer, chat template and detokenizer."""

import hashlib
import logging
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from weakref import WeakValueDictionary

import msgspec

from rollserve.config.model import ModelSettings
from rollserve.engine.interface import Delta, LoadedAdapter, Metered, Request, Usage
from rollserve.errors import InvalidRequestError, RequestError, StartupError
from rollserve.handlers.backend import GenerationBackend
from rollserve.logs import about
from rollserve.protocol import (
    ChangeAdapter,
    Chat,
    Event,
    Failure,
    Generate,
    Generation,
    Invoke,
    PromptReport,
    Ready,
    Update,
)
from rollserve.sampling import Sampling
from rollserve.worker.loop import Commit, Loop, Service
from rollserve.worker.services.adapters import AdapterCache
from rollserve.worker.text.chat import render_chat
from rollserve.worker.text.grammars import CompiledGrammar, Grammars, Matcher
from rollserve.worker.text.output import Output
from rollserve.worker.text.preparer import Preparer, run_into
from rollserve.worker.text.prompts import Prompts, Span, within_settings
from rollserve.worker.text.tools import CallParser
from rollserve.worker.text.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

_PREPARE_POLL_S = 0.002
_QUICK_PROMPT_BYTES = 4096  # Such a prompt takes a few milliseconds, so it needs no thread.
_WARM_UP_ID = 0  # The front-end's ids start at 1.


@dataclass(frozen=True)
class _Prompt:
    """What the sequences of one prompt have in common."""

    token_ids: list[int]
    grammar: CompiledGrammar | None
    make_parser: Callable[[], CallParser] | None


@dataclass(frozen=True)
class Prepared:
    request: Generate
    prompt: Future[_Prompt | list[Span]]


class GenerationService(Service):
    def __init__(self, backend: GenerationBackend, settings: ModelSettings) -> None:
        limits = within_settings(backend.engine.limits, settings)
        self.ready = Ready(
            settings.max_sequences,
            generates=True,
            resumes=limits.can_resume,
            task="text-generation" if limits.continues_prompt else "text2text-generation",
            revision=backend.revision,
            max_prompt_tokens=limits.max_prompt_tokens,
            max_total_tokens=limits.max_total_tokens,
            generation_defaults=backend.generation_defaults,
        )
        self._engine = backend.engine
        self._meter = backend.engine if isinstance(backend.engine, Metered) else None
        self._tokenizer = backend.tokenizer
        self._vocabulary = Vocabulary(backend.tokenizer)
        self._prompts = Prompts(backend, self._vocabulary.longest_token, limits)
        self._grammars = Grammars(backend.tokenizer, limits.vocab_size, self._prompts.eos_token_ids)
        self._preparer = Preparer()
        self._shared: WeakValueDictionary[tuple[int, bytes], Future[_Prompt | list[Span]]] = WeakValueDictionary()
        self._preparing: dict[int, Prepared] = {}
        self._running: dict[int, tuple[Prepared, Output]] = {}  # requests in the engine
        self._adapters = AdapterCache(backend.adapters) if backend.adapters else None
        self._without_adapter: dict[int, tuple[Prepared, _Prompt]] = {}  # requests that wait for theirs
        self.adapters = self._adapters.registered if self._adapters else {}

    def start(self, loop: Loop | None) -> None:
        """Serves one request, so that a worker reports ready only after it has produced text."""
        length = min(2, self._engine.limits.max_prompt_tokens)  # NxD Inference cannot take a lone token.
        generation = Generation(prompt="Hi, you", sampling=Sampling(max_new_tokens=2), truncate=length, ignore_eos=True)
        events = self.add(self.prepare(Generate(_WARM_UP_ID, generation)))
        while self._running:
            events += self.step()
        if isinstance(events[-1], Failure):
            raise StartupError(f"The model loaded, but its first request failed: {events[-1].message}")

    def prepare(self, request: Generate | Invoke) -> Prepared:
        """A prompt is read once for all of its sequences, and on another thread unless that is quick."""
        assert isinstance(request, Generate)
        generation = request.generation
        options = self._prompts.truncation(generation), generation.truncation_side, generation.add_special_tokens
        encoded = msgspec.msgpack.encode((generation.prompt, options, generation.grammar))
        key = request.first_id, hashlib.sha256(encoded).digest()
        if (prompt := self._shared.get(key)) is None:
            if len(encoded) > _QUICK_PROMPT_BYTES or generation.is_constrained:
                prompt = self._preparer.submit(request.first_id, partial(self._read, generation))
            else:
                run_into(prompt := Future(), partial(self._read, generation))
            self._shared[key] = prompt
        return Prepared(request, prompt)

    def prepare_change(self, change: ChangeAdapter) -> Commit:
        return self._adapters.prepare(change) if self._adapters else super().prepare_change(change)

    def add(self, prepared: Prepared) -> list[Event]:
        request = prepared.request
        if not prepared.prompt.done():
            self._preparing[request.id] = prepared
            return []
        if prepared.prompt.cancelled():  # with another sequence of the request
            return [Update(request.id, finish="abort")]
        if error := prepared.prompt.exception():
            return [_failure(request, "Preparing the prompt", error)]
        if isinstance(prompt := prepared.prompt.result(), list):
            return [Update(request.id, prompt=PromptReport(len(prompt), spans=prompt), finish="length")]
        if not request.adapter:
            return self._start(prepared, prompt, None)
        assert self._adapters
        self._without_adapter[request.id] = prepared, prompt
        self._adapters.enqueue(request.id, request.adapter)
        return self._admit()

    def cancel(self, rid: int) -> list[Event]:
        self._engine.abort(rid)
        if self._adapters:
            self._adapters.release(rid)
        if waiting := self._preparing.pop(rid, None):
            waiting.prompt.cancel()
        is_known = waiting or self._without_adapter.pop(rid, None) or self._running.pop(rid, None)
        return [Update(rid, finish="abort")] if is_known else []

    def poll_timeout_s(self) -> float | None:
        return 0 if self._running else _PREPARE_POLL_S if self._preparing or self._without_adapter else None

    def step(self) -> list[Event]:
        preparing, self._preparing = self._preparing, {}
        events = [event for prepared in preparing.values() for event in self.add(prepared)] + self._admit()
        for delta in self._engine.step() if self._running else ():
            if delta.rid in self._running and (event := self._event(delta)):
                events.append(event)
                if event.is_terminal:
                    self.cancel(delta.rid)
        return events

    def usage(self) -> Usage | None:
        return self._meter.usage() if self._meter else None

    def close(self) -> None:
        self._preparer.close()
        if self._adapters:
            self._adapters.close()
        self._engine.close()

    def _read(self, generation: Generation) -> _Prompt | list[Span]:
        prompt, grammar, make_parser = generation.prompt, generation.grammar, None
        if generation.only_tokenize:
            return self._prompts.spans(str(prompt), self._prompts.truncation(generation))
        if isinstance(prompt, Chat):
            chat = render_chat(prompt, self._tokenizer)
            prompt, grammar, make_parser = chat.text, chat.grammar or grammar, chat.make_parser
        prompt_ids = self._prompts.token_ids(prompt, generation)
        return _Prompt(prompt_ids, self._grammars.compile(grammar) if grammar else None, make_parser)

    def _admit(self) -> list[Event]:
        events: list[Event] = []
        for rid, outcome in self._adapters.admit() if self._adapters else ():
            prepared, prompt = self._without_adapter.pop(rid)
            if isinstance(outcome, LoadedAdapter):
                events += self._start(prepared, prompt, outcome)
            else:
                events.append(_adapter_failure(prepared.request, outcome))
        return events

    def _start(self, prepared: Prepared, prompt: _Prompt, adapter: LoadedAdapter | None) -> list[Event]:
        request = prepared.request
        try:
            self._running[request.id] = prepared, self._add_to_engine(request, prompt, adapter)
        except BaseException as error:
            self.cancel(request.id)
            return [_failure(request, "Starting the request", error)]
        return []

    def _add_to_engine(self, request: Generate, prompt: _Prompt, adapter: LoadedAdapter | None) -> Output:
        generation, continues = request.generation, self._engine.limits.continues_prompt
        sampling = self._prompts.sampling(generation, len(prompt.token_ids))
        token_ids, sampling = self._prompts.resumed(prompt.token_ids, sampling, generation.resumed)
        parser = prompt.make_parser() if prompt.make_parser else None
        output = Output(
            request.id, generation, prompt.token_ids, self._vocabulary, continues_prompt=continues, parser=parser
        )
        submit = partial(self._preparer.submit, request.first_id)
        constraint = Matcher(prompt.grammar, submit) if prompt.grammar else None
        self._engine.add(Request(request.id, token_ids, sampling, constraint, adapter, generation.cache_salt))
        return output

    def _event(self, delta: Delta) -> Update | Failure | None:
        prepared, output = self._running[delta.rid]
        if delta.finish == "error":
            if not delta.is_invalid:
                with about(prepared.request.request_id):
                    logger.warning("the engine gave up on the request: %s", delta.error)
            return Failure(delta.rid, delta.error, delta.is_invalid)
        try:
            return output.update(delta)
        except BaseException as error:
            return _failure(prepared.request, "Decoding the output", error)


def _failure(request: Generate, activity: str, error: BaseException) -> Failure:
    """`error` need not be an Exception: a panic in the tokenizer is none."""
    if isinstance(error, InvalidRequestError):
        return Failure(request.id, str(error), is_invalid=True)
    with about(request.request_id):
        logger.error("%s failed", activity, exc_info=error)
    return Failure(request.id, f"{activity} failed: {type(error).__name__}: {error}")


def _adapter_failure(request: Generate, error: BaseException) -> Failure:
    assert request.adapter
    activity = f"Loading the adapter {request.adapter.name}"
    if isinstance(error, RequestError):
        return Failure(request.id, f"{activity} failed. {error}")
    return _failure(request, activity, error)
