"""Detokenization and stop strings, on each kind of tokenizer."""

import functools

import pytest
from hypothesis import given, settings, strategies as st
from tokenizers import Tokenizer, decoders, normalizers
from tokenizers.models import BPE
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from rollserve.engine.interface import Delta
from rollserve.protocol import Generation
from rollserve.sampling import Sampling
from rollserve.worker.text.detokenizer import Detokenizer
from rollserve.worker.text.output import Output
from rollserve.worker.text.stops import find_stop
from rollserve.worker.text.vocabulary import Vocabulary
from tests.support import models

BYTE_LEVEL, BYTE_FALLBACK, UNIGRAM = KINDS = ("byte-level BPE", "SentencePiece with byte fallback", "unigram")
SAMPLE = "the cat . it 's 안녕하세요 😀👩‍👩‍👧 é\n\n  \ufffd 世界"


def llama2_style():
    """The normalizer and decoder of Llama 2 and Mistral, over a small vocabulary."""
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("a", "t"), ("▁", "c"), ("▁c", "at"), ("▁", "▁")]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abcdehinostw.'안"]
    vocab = {piece: index for index, piece in enumerate([*pieces, *map("".join, merges)])}
    tokenizer = Tokenizer(BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", unk_token="<unk>")


class Text:
    def __init__(self, kind):
        source = {BYTE_LEVEL: models.SMOLLM, UNIGRAM: models.FLAN_T5}.get(kind)
        self.tokenizer = AutoTokenizer.from_pretrained(models.download(source)) if source else llama2_style()
        self.vocabulary = Vocabulary(self.tokenizer)
        size = len(self.tokenizer)
        one_token = st.sampled_from(self.encode(SAMPLE)) | st.integers(0, 300) | st.integers(0, size + 5)
        words = st.sampled_from(SAMPLE.split(" ")).map(self.encode)
        # Whole characters mixed with stray bytes, special tokens and ids that the tokenizer lacks.
        self.any_ids = st.lists(one_token.map(lambda i: [i]) | words, max_size=12).map(lambda runs: sum(runs, []))  # noqa: RUF017

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def decode(self, ids, skip_special=True):
        return self.tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=skip_special)

    def pieces(self, ids, prompt_ids=(), skip_special=True):
        detokenizer = Detokenizer(self.vocabulary, prompt_ids, skipped=None if skip_special else frozenset())
        return [*map(detokenizer.push, ids), detokenizer.flush()]

    def updates(self, ids, *, burst=1, finish="length", **options):
        generation = Generation(prompt="", sampling=Sampling(max_new_tokens=99), **options)
        output, updates = Output(1, generation, [], self.vocabulary, continues_prompt=True), []
        for at in range(0, len(ids), burst):
            updates.append(
                output.update(Delta(1, ids[at : at + burst], finish=finish if at + burst >= len(ids) else None))
            )
            if updates[-1] and updates[-1].finish:
                break
        return updates


text_for = functools.cache(Text)


def texts(updates):
    return ["".join(token.text for token in update.tokens) if update else "" for update in updates]


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=400)
@given(data=st.data(), skip_special=st.booleans())
def test_joined_pieces_equal_the_full_decode(kind, data, skip_special):
    text = text_for(kind)
    ids = data.draw(text.any_ids)
    assert "".join(text.pieces(ids, skip_special=skip_special)) == text.decode(ids, skip_special)


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=300)
@given(data=st.data())
def test_prompt_plus_pieces_equals_the_full_decode(kind, data):
    text = text_for(kind)
    prompt, ids = data.draw(text.any_ids), data.draw(text.any_ids)
    whole, start = text.decode(prompt + ids), text.decode(prompt)
    if whole.startswith(start):  # unless the output completes or spoils the prompt's last character
        assert start + "".join(text.pieces(ids, prompt)) == whole


@pytest.mark.parametrize("kind", [BYTE_FALLBACK, UNIGRAM])
def test_the_first_word_keeps_its_space(kind):
    text = text_for(kind)
    assert text.pieces(text.encode("cat"), [*text.encode("the"), text.tokenizer.eos_token_id]) == [" cat", ""]


@pytest.mark.parametrize("kind", [BYTE_LEVEL, BYTE_FALLBACK])
def test_only_whole_characters_are_sent(kind):
    text = text_for(kind)
    ids = text.encode("😀 안녕하세요 the cat")
    pieces = text.pieces(ids)
    assert "".join(pieces) == "😀 안녕하세요 the cat"
    assert "" in pieces[:-1], "some character was split over tokens"
    assert pieces[-2:] == [" cat", ""], "and plain text is not held"


def test_a_prompt_that_ends_in_mid_character_is_not_repeated():
    text = text_for(BYTE_LEVEL)
    ids = text.encode("the cat 😀")
    assert "".join(text.pieces(ids[-1:], ids[:-1])) == "😀"


def test_text_that_may_begin_a_stop_string_is_held_then_dropped_or_released():
    text = text_for(BYTE_LEVEL)
    stop = (" b c d",)
    assert texts(text.updates(text.encode("a b c d e"), stop=stop)) == ["a", "", "", ""]
    assert texts(text.updates(text.encode("a b c x y"), stop=stop)) == ["a", "", "", " b c x", " y"]
    assert texts(text.updates(text.encode("a b c"), stop=stop)) == ["a", "", " b c"]
    assert texts(text.updates(text.encode("a b c d e"), stop=stop, include_stop=True)) == ["a", "", "", " b c d"]


def test_a_stop_string_of_byte_tokens_stops_at_once():
    text = text_for(BYTE_FALLBACK)
    updates = text.updates(text.encode("the\n\n\ncat"), stop=("\n",))
    assert (texts(updates), updates[-1].finish) == (["the", ""], "stop_sequence")


def test_held_text_is_never_put_on_the_end_of_text_token():
    text = text_for(BYTE_FALLBACK)
    last = text.updates([*text.encode("the\n"), text.tokenizer.eos_token_id], finish="eos")[-1]
    assert [(token.text, token.special) for token in last.tokens] == [("\n", False), ("", True)]


@pytest.mark.parametrize("kind", [BYTE_LEVEL, BYTE_FALLBACK])
@settings(max_examples=300)
@given(
    st.text("ab \n😀", min_size=1, max_size=24),
    st.lists(st.text("ab \n😀", min_size=1, max_size=4), min_size=1, max_size=3),
    st.integers(1, 3),
    st.booleans(),
)
def test_the_stream_is_the_text_up_to_the_first_stop(kind, source, stops, burst, include_stop):
    text = text_for(kind)
    ids = text.encode(source)
    expected, finish = text.decode(ids), "length"
    for end in range(len(expected) + 1):
        if lengths := [len(stop) for stop in stops if expected[:end].endswith(stop)]:
            expected, finish = expected[: end if include_stop else end - max(lengths)], "stop_sequence"
            break
    updates = text.updates(ids, burst=burst, stop=tuple(stops), include_stop=include_stop)
    sent_ids = [token.id for update in updates if update for token in update.tokens]
    assert ("".join(texts(updates)), updates[-1].finish) == (expected, finish)
    assert sent_ids == (ids if finish == "length" else ids[: len(sent_ids)])


@pytest.mark.parametrize("kind", [BYTE_LEVEL, BYTE_FALLBACK])
@settings(max_examples=200)
@given(data=st.data(), stop=st.sampled_from([(), ("\n",), ("😀\n", "t😀😀😀😀😀")]))
def test_long_runs_of_bytes_give_the_text_of_decoding_after_each_token(kind, data, stop):
    text = text_for(kind)
    emoji, newline = (text.encode(f"t{piece}")[1:] for piece in ("😀", "\n"))
    runs = st.sampled_from([emoji * 5, emoji[:-1] * 9, emoji[-1:] * 17, emoji[-1:], newline, text.encode("t")])
    ids = [token for run in data.draw(st.lists(runs, min_size=1, max_size=6)) for token in run]
    wholes = (text.decode(ids[:count]) for count in range(1, len(ids) + 1))
    cut = next((whole[: found[0]] for whole in wholes if (found := find_stop(whole, stop))), text.decode(ids))
    assert "".join(texts(text.updates(ids, stop=stop))) == cut


@pytest.mark.parametrize(("kind", "piece"), [(BYTE_LEVEL, "Ģ"), (BYTE_FALLBACK, "<0xFF>")])
def test_each_invalid_byte_is_decoded_a_bounded_number_of_times(kind, piece, monkeypatch):
    text, lengths = text_for(kind), []
    decode = text.vocabulary.decode
    monkeypatch.setattr(text.vocabulary, "decode", lambda ids: lengths.append(len(ids)) or decode(ids))
    updates = text.updates([text.tokenizer.convert_tokens_to_ids(piece)] * 8000, stop=("the",))
    assert "".join(texts(updates)) == "\ufffd" * 8000
    assert sum(lengths) < 40 * 8000
