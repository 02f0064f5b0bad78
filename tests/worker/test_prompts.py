"""Reading prompts: truncation, the cost of long texts, and the threads that do it."""

import threading
from types import SimpleNamespace

import pytest
from tokenizers import processors
from transformers import AutoTokenizer

from rollserve.config.model import ModelSettings
from rollserve.engine.interface import Limits
from rollserve.errors import InvalidRequestError
from rollserve.handlers.backend import GenerationBackend
from rollserve.protocol import AS_MANY_AS_FIT, Chat, Failure, Generate, Generation, Grammar, Update
from rollserve.sampling import Sampling
from rollserve.worker.services.generation import GenerationService
from rollserve.worker.text.prompts import Prompts
from tests.support import models
from tests.support.engines import engine_for

BOS = 1


class Watched:
    """A real tokenizer, which notes its texts and can be made to wait or to panic."""

    def __init__(self):
        self._real = AutoTokenizer.from_pretrained(models.download(models.SMOLLM))
        self._real.backend_tokenizer.post_processor = processors.TemplateProcessing(
            single="<|im_start|> $A", special_tokens=[("<|im_start|>", BOS)]
        )
        self.lengths, self.may_go_on = [], threading.Event()

    def __getattr__(self, name):
        return getattr(self._real, name)

    def __len__(self):
        return len(self._real)

    def __call__(self, text, **options):
        self.lengths.append(len(text))
        if "WAIT" in text:
            assert self.may_go_on.wait(120)
        if "PANIC" in text:
            raise BaseException("as a Rust library raises")
        return self._real(text, **options)


@pytest.fixture(scope="module")
def tokenizer():
    return Watched()


@pytest.fixture
def prompts(tokenizer):
    engine = SimpleNamespace(limits=Limits(len(tokenizer), 131071, 131071, 131072))
    return Prompts(GenerationBackend(engine, tokenizer, frozenset()), 81)


@pytest.fixture(scope="module")
def service(tokenizer, tmp_path_factory):
    folder = models.save_tiny(tmp_path_factory.mktemp("tiny"), "llama", vocab_size=49152)
    return GenerationService(
        GenerationBackend(engine_for(folder, num_threads=1), tokenizer, frozenset({2})), ModelSettings()
    )


def ids_of(prompts, prompt, *, is_chat=False, max_new_tokens=1, **options):
    sampling = Sampling(max_new_tokens=max_new_tokens)
    return prompts.token_ids(prompt, Generation(prompt=Chat([]) if is_chat else prompt, sampling=sampling, **options))


def add(service, rid, prompt, index=0, *, length=1, **options):
    generation = Generation(prompt=prompt, sampling=Sampling(max_new_tokens=length), **options)
    return service.add(service.prepare(Generate(rid, generation, index=index)))


def finish(service, count):
    events = []
    while sum(event.is_terminal for event in events) < count:
        events += service.step()
    return events


@pytest.mark.parametrize("repeats", [1, 100_000])
def test_truncate_keeps_the_token_that_starts_a_text(prompts, tokenizer, repeats):
    text = "one two three four five. " * repeats
    last = tokenizer.encode(text[-99:])[-3:]
    assert ids_of(prompts, text, truncate=4) == [BOS, *last]
    assert ids_of(prompts, f"<|im_start|>{text}", truncate=4, is_chat=True) == [BOS, *last]
    assert ids_of(prompts, text, truncate=3, is_chat=True) == last
    assert ids_of(prompts, text, truncate=1) == last[-1:]
    assert ids_of(prompts, [BOS, 5, 6], truncate=2) == [5, 6]


@pytest.mark.parametrize("repeats", [1, 100_000])
def test_truncating_on_the_right_keeps_the_first_tokens(prompts, tokenizer, repeats):
    text = "one two three four five. " * repeats
    assert ids_of(prompts, text, truncate=4, truncation_side="right") == tokenizer.encode(text[:99])[:4]
    assert ids_of(prompts, [4, 5, 6], truncate=2, truncation_side="right") == [4, 5]


def test_truncating_to_fit_leaves_room_for_the_output(prompts):
    assert ids_of(prompts, [4, 5, 6, 7], truncate=AS_MANY_AS_FIT, max_new_tokens=131072 - 3) == [5, 6, 7]
    assert ids_of(prompts, [4, 5, 6, 7], truncate=AS_MANY_AS_FIT) == [4, 5, 6, 7]


@pytest.mark.parametrize(
    ("is_chat", "given", "has_bos"),
    [(False, None, True), (False, False, False), (True, None, False), (True, True, True)],
)
def test_add_special_tokens(prompts, is_chat, given, has_bos):
    assert (ids_of(prompts, "one", is_chat=is_chat, add_special_tokens=given)[0] == BOS) == has_bos


def test_truncate_lists_the_tokens_that_generation_would_get(prompts):
    assert [token for token, *_ in prompts.spans("a b c d e", 3)] == ids_of(prompts, "a b c d e", truncate=3)


@pytest.mark.parametrize(
    ("text", "message"),
    [("word " * 1_200_000, "at least 13.* at most 131071"), (" " * 6_000_000, "limit is 2097136")],
    ids=["tokens", "characters"],
)
def test_a_text_that_cannot_fit_is_never_tokenized_whole(prompts, tokenizer, text, message):
    with pytest.raises(InvalidRequestError, match=message):
        ids_of(prompts, text)
    assert max(tokenizer.lengths[-10:]) <= 1 << 15


def test_a_long_text_that_just_fits_has_the_tokenizers_own_ids(prompts, tokenizer):
    text = " word" * 131070
    assert ids_of(prompts, text) == tokenizer.encode(text, verbose=False)
    with pytest.raises(InvalidRequestError, match="has 131072 tokens"):
        ids_of(prompts, f"{text} more")


def test_a_long_prompt_is_read_once_while_other_requests_go_on(service, tokenizer):
    tokenizer.lengths.clear()
    long = "word " * 2000 + "WAIT"
    assert [event for index in range(24) for event in add(service, 100 + index, long, index, truncate=9)] == []
    assert add(service, 200, "short", grammar=Grammar("regex", "a+")) == []
    assert [event.id for event in finish(service, 1)] == [200]
    tokenizer.may_go_on.set()
    assert sorted(event.id for event in finish(service, 24)) == list(range(100, 124))
    assert tokenizer.lengths.count(len(long)) == 1


def test_a_panic_fails_one_request(service):
    (failure,) = add(service, 300, "PANIC")
    assert (type(failure), failure.is_invalid) == (Failure, False)
    add(service, 301, "fine")
    assert [type(event) for event in finish(service, 1)] == [Update]


def test_a_slow_grammar_gives_the_same_text_and_lets_others_pass(service, monkeypatch):
    def text_of(rid, events):
        return "".join(token.text for event in events if event.id == rid for token in event.tokens)

    grammar = Grammar("regex", "[a-z ]{60}")
    add(service, 400, "a", length=9, grammar=grammar)
    expected = text_of(400, finish(service, 1))
    monkeypatch.setattr("rollserve.worker.text.grammars._SLOW_MASK_S", -1)
    add(service, 401, "a", length=9, grammar=grammar)
    events = []
    while not events:
        events += service.step()
    service._preparer.submit(401, (may_go_on := threading.Event()).wait)  # Its next mask waits behind this.
    add(service, 402, "b", length=20, ignore_eos=True)
    events += finish(service, 1)
    assert events[-1].id == 402
    may_go_on.set()
    assert text_of(401, events + finish(service, 1)) == expected
