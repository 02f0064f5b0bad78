"""The service for generation: any engine, behind the one tokenizer, chat template and detokenizer."""

import hashlib
import logging
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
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
from rollserve.worker.services.media import MediaIntake
from rollserve.worker.text.chat import render_chat, why_chat_fails
from rollserve.worker.text.grammars import CompiledGrammar, Grammars, Lead, Matcher
from rollserve.worker.text.output import Output
from rollserve.worker.text.preparer import Preparer, run_into
from rollserve.worker.text.prompts import Prompts, within_settings
from rollserve.worker.text.reasoning_budget import ReasoningBudget
from rollserve.worker.text.replies.formats import Formats
from rollserve.worker.text.replies.parser import Expectation, ReplyParser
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
    # Only a chat has these:
    expected: Expectation | None = None
    budget: tuple[int, Lead] | None = None
    media: object = None


@dataclass(frozen=True)
class Prepared:
    request: Generate
    key: tuple[int, bytes]
    prompt: Future[_Prompt | PromptReport]


@dataclass(frozen=True)
class _Running:
    """A sequence in the engine."""

    prepared: Prepared
    output: Output
    budget: ReasoningBudget | None
    add_to_engine: Callable[[list[int] | None], None]  # given the output so far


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
        self._formats = Formats.of(settings)
        self._vocabulary = Vocabulary(backend.tokenizer)
        self._prompts = Prompts(backend, self._vocabulary.longest_token, limits)
        self._grammars = Grammars(backend.tokenizer, limits.vocab_size, self._prompts.eos_token_ids)
        self._preparer, self._media_preparer = Preparer(), Preparer()  # Slow images must not hold up grammars.
        self._media = MediaIntake(backend.media, settings, self._prompts)
        self._shared: WeakValueDictionary[tuple[int, bytes], Future[_Prompt | PromptReport]] = WeakValueDictionary()
        self._preparing: dict[int, Prepared] = {}
        self._running: dict[int, _Running] = {}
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
        if self._tokenizer.chat_template and (problem := why_chat_fails(self._tokenizer)):
            logger.warning('A chat of one "Hello" fails. %s', problem)

    def prepare(self, request: Generate | Invoke) -> Prepared:
        """A prompt is read once for all of its sequences, and on another thread unless that is quick."""
        assert isinstance(request, Generate)
        generation = request.generation
        options = self._prompts.truncation(generation), generation.truncation_side, generation.add_special_tokens
        encoded = msgspec.msgpack.encode((generation.prompt, options, generation.grammar))
        key = request.first_id, hashlib.sha256(encoded).digest()
        if (prompt := self._shared.get(key)) is None:
            read = partial(self._read, generation, lambda: key in self._shared)
            if isinstance(generation.prompt, Chat) and generation.prompt.media:
                prompt = self._media_preparer.submit(request.first_id, read)
            elif len(encoded) > _QUICK_PROMPT_BYTES or generation.is_constrained:
                prompt = self._preparer.submit(request.first_id, read)
            else:
                run_into(prompt := Future(), read)
            self._shared[key] = prompt
        return Prepared(request, key, prompt)

    def prepare_change(self, change: ChangeAdapter) -> Commit:
        return self._adapters.prepare(change) if self._adapters else super().prepare_change(change)

    def add(self, prepared: Prepared) -> list[Event]:
        request = prepared.request
        if not prepared.prompt.done():
            self._preparing[request.id] = prepared
            return []
        if prepared.prompt.cancelled() or isinstance(prepared.prompt.exception(), CancelledError):
            return [Update(request.id, finish="abort")]  # It was cancelled with another sequence of the request.
        if error := prepared.prompt.exception():
            return [_failure(request, "Preparing the prompt", error)]
        if isinstance(prompt := prepared.prompt.result(), PromptReport):
            return [Update(request.id, prompt=prompt, finish="length")]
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
            self._shared.pop(waiting.key, None)  # An encoder that is at work then stops.
        is_known = waiting or self._without_adapter.pop(rid, None) or self._running.pop(rid, None)
        return [Update(rid, finish="abort")] if is_known else []

    def poll_timeout_s(self) -> float | None:
        return 0 if self._running else _PREPARE_POLL_S if self._preparing or self._without_adapter else None

    def step(self) -> list[Event]:
        preparing, self._preparing = self._preparing, {}
        events = [event for prepared in preparing.values() for event in self.add(prepared)] + self._admit()
        for delta in self._step_engine() if self._running else ():
            if delta.rid in self._running and (event := self._event(delta)):
                events.append(event)
                if event.is_terminal:
                    self.cancel(delta.rid)
        return events

    def usage(self) -> Usage | None:
        return self._meter.usage() if self._meter else None

    def close(self) -> None:
        self._preparer.close()
        self._media_preparer.close()
        if self._adapters:
            self._adapters.close()
        self._engine.close()

    def _step_engine(self) -> list[Delta]:
        with self._media.turn():
            return self._engine.step()

    def _read(self, generation: Generation, is_wanted: Callable[[], bool]) -> _Prompt | PromptReport:
        if isinstance(given := generation.prompt, Chat):
            return self._read_chat(given, generation, is_wanted)
        if generation.only_tokenize:
            spans = self._prompts.spans(str(given), self._prompts.truncation(generation))
            return PromptReport(len(spans), spans=spans)
        token_ids = self._prompts.token_ids(given, generation)
        return _Prompt(token_ids, self._grammars.compile(generation.grammar) if generation.grammar else None)

    def _read_chat(self, given: Chat, generation: Generation, is_wanted: Callable[[], bool]) -> _Prompt | PromptReport:
        self._media.check(media := given.media)
        chat = render_chat(given, self._tokenizer, self._formats)
        if generation.only_tokenize:
            return PromptReport(self._media.count(chat.text, media) if media else self._prompts.count(chat.text))
        token_ids = [] if media else self._prompts.token_ids(chat.text, generation)
        grammar, encoded = chat.grammar or generation.grammar, None
        compiled = self._grammars.compile(grammar, chat.lead) if grammar else None
        if media:  # This is the costly part, so it comes last.
            token_ids, encoded = self._media.encode(chat.text, media, generation, is_wanted)
        return _Prompt(token_ids, compiled, chat.expected, chat.budget, encoded)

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
            self._running[request.id] = self._run(prepared, prompt, adapter)
        except BaseException as error:
            self.cancel(request.id)
            return [_failure(request, "Starting the request", error)]
        return []

    def _run(self, prepared: Prepared, prompt: _Prompt, adapter: LoadedAdapter | None) -> _Running:
        rid, generation = prepared.request.id, prepared.request.generation
        if prompt.media and adapter and adapter.is_for_text_only:
            raise InvalidRequestError(
                "This adapter also changes the encoder of images or sounds, which all requests share. Send it only "
                "text, or serve it as a model of its own, by naming it in option.model_id."
            )
        sampling = self._prompts.sampling(generation, len(prompt.token_ids))
        submit = partial(self._preparer.submit, prepared.request.first_id)

        def add_to_engine(output_ids: list[int] | None) -> None:
            given = self._prompts.resumed(prompt.token_ids, sampling, output_ids)
            constraint = Matcher(prompt.grammar, submit) if prompt.grammar else None
            self._engine.add(Request(rid, *given, constraint, adapter, generation.cache_salt, prompt.media))

        parser = ReplyParser(prompt.expected) if prompt.expected else None
        continues = self._engine.limits.continues_prompt
        output = Output(rid, generation, prompt.token_ids, self._vocabulary, continues_prompt=continues, parser=parser)
        budget = self._budget(generation, prompt, sampling.max_new_tokens)
        add_to_engine(generation.resumed)
        return _Running(prepared, output, budget, add_to_engine)

    def _budget(self, generation: Generation, prompt: _Prompt, max_new_tokens: int) -> ReasoningBudget | None:
        if not prompt.budget:
            return None
        num_tokens, lead = prompt.budget
        ending_ids = self._tokenizer.encode(lead.end + lead.after, add_special_tokens=False)
        if num_tokens + len(ending_ids) >= max_new_tokens:  # No room would be left for an answer.
            return None
        return ReasoningBudget(num_tokens, lead, ending_ids, self._tokenizer.decode, list(generation.resumed or ()))

    def _event(self, delta: Delta) -> Update | Failure | None:
        running = self._running[delta.rid]
        request = running.prepared.request
        if delta.finish == "error":
            if not delta.is_invalid:
                with about(request.request_id):
                    logger.warning("the engine gave up on the request: %s", delta.error)
            return Failure(delta.rid, delta.error, delta.is_invalid)
        try:
            if running.budget and (ending := running.budget.overrule(delta)):
                self._engine.abort(delta.rid)
                running.add_to_engine(running.budget.token_ids)
                delta = ending
            return running.output.update(delta)
        except BaseException as error:
            return _failure(request, "Decoding the output", error)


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
