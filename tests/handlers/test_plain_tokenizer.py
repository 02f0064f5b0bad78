"""The tokenizer that needs no transformers, against the one that transformers makes from the same files."""

import json
import random
from types import SimpleNamespace

import pytest
from tokenizers import Tokenizer, normalizers, pre_tokenizers, processors
from tokenizers.models import BPE, Unigram, WordPiece
from transformers import AutoTokenizer

from rollserve.engine.runners.encoder_families import ENCODER_FAMILIES
from rollserve.engine.runners.families import FAMILIES
from rollserve.errors import NeedsTransformersError, StartupError
from rollserve.handlers.checkpoint.json_files import read_json
from rollserve.handlers.checkpoint.opening import open_checkpoint
from rollserve.handlers.checkpoint.tokenizer.classes import AS_SAVED, CLASSES
from rollserve.handlers.checkpoint.tokenizer.loading import load_tokenizer
from rollserve.handlers.checkpoint.tokenizer.plain import PlainTokenizer
from tests.support import models
from tests.support.loading import context_for

TEXTS = [
    "Hello, World! It's the 2024 test, isn't it ?",
    "",
    " ",
    "  the  tabs\tand\r\nlines\n\n end ",
    "Café cafe\u0301 Straße ÅNGSTRÖM ﬁne ①",
    "你好世界 こんにちは 안녕 مرحبا Привет नमस्ते",
    "👍🏽 👩\u200d👩\u200d👧 🇫🇷\u00a0\x00\ufffd",
    "the" * 40,
]
LETTERS = sorted(set("".join(TEXTS[:5]).lower() + "HW你好") - set(" \t\r\n"))
MERGES = [("t", "h"), ("th", "e"), ("l", "l"), ("e", "s"), ("2", "0"), ("i", "t")]
MARKS = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "<bos>", "<eos>", "<|endoftext|>"]
MARKS += ["[UNK]", "[CLS]", "[SEP]", "[PAD]", "[MASK]"]
FLAGS = ("lstrip", "rstrip", "single_word", "normalized", "special")
# For each class: a type of model that has it, and its kind of vocabulary.
KINDS = {
    AS_SAVED: ("llama", "bytes"),
    "GPT2Tokenizer": ("llama", "bytes"),
    "Qwen2Tokenizer": ("qwen3", "bytes"),
    "LlamaTokenizer": ("llama", "pieces"),
    "GemmaTokenizer": ("gemma2", "pieces"),
    "BertTokenizer": ("bert", "words"),
    "DistilBertTokenizer": ("distilbert", "words"),
    "RobertaTokenizer": ("roberta", "bytes"),
    "XLMRobertaTokenizer": ("xlm-roberta", "unigram"),
    "MPNetTokenizer": ("mpnet", "words"),
}


def small_backend(kind):
    """Its normalizer is one that no class has, so the ids show whether the file's steps or the class's are used."""
    merges = [*MERGES, ("Ġ" if kind == "bytes" else "▁", "the")]
    pieces = {
        "bytes": sorted(pre_tokenizers.ByteLevel.alphabet()),
        "pieces": ["▁", *LETTERS, *(f"<0x{byte:02X}>" for byte in range(256))],
        "words": [*LETTERS, *(f"##{letter}" for letter in LETTERS)],
        "unigram": ["▁", *LETTERS],
    }[kind]
    vocab = {token: index for index, token in enumerate([*MARKS, *pieces, *map("".join, merges)])}
    if kind == "words":
        backend = Tokenizer(WordPiece(vocab, unk_token="[UNK]"))
    elif kind == "unigram":
        backend = Tokenizer(Unigram([(token, -1 - index / 100) for token, index in vocab.items()], 3))
    else:
        backend = Tokenizer(BPE(vocab, merges, byte_fallback=kind == "pieces"))
    backend.normalizer = normalizers.NFKD()
    backend.pre_tokenizer = pre_tokenizers.ByteLevel() if kind == "bytes" else pre_tokenizers.Metaspace()
    backend.post_processor = processors.TemplateProcessing("<s> $A", "<s> $A <s>:1 $B:1", [("<s>", 0)])
    backend.add_special_tokens(MARKS)
    return backend


def write_json(folder, **files):
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))


def save(folder, name, model_type=None, **settings):
    usual_type, kind = KINDS[name]
    small_backend(kind).save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": name} | settings
    write_json(folder, config={"model_type": model_type or usual_type}, tokenizer_config=settings)
    return folder


def plain(folder):
    return load_tokenizer(folder, SimpleNamespace(**read_json(folder / "config.json", dict)))


def assert_same(folder):
    ours, theirs = plain(folder), AutoTokenizer.from_pretrained(folder)
    for name in (
        *("special_tokens_map", "eos_token_id", "unk_token_id", "chat_template"),
        *("padding_side", "truncation_side"),
    ):
        assert getattr(ours, name) == getattr(theirs, name), name
    assert list(ours.model_input_names) == theirs.model_input_names
    assert min(ours.model_max_length, 10**20) == min(theirs.model_max_length, 10**20)
    assert (len(ours), ours.get_added_vocab()) == (len(theirs), theirs.get_added_vocab())
    assert sorted(ours.all_special_ids) == sorted(theirs.all_special_ids)
    assert flags_of(ours) == flags_of(theirs)
    for pair in (False, True):
        assert ours.num_special_tokens_to_add(pair) == theirs.num_special_tokens_to_add(pair)

    texts = TEXTS + [f"{token}the {token} it{token}{token}\n" for token in sorted(theirs.get_added_vocab())[:20]]
    fields = {"return_token_type_ids": True, "return_attention_mask": False}
    for arguments, options in (
        ([texts], {"return_offsets_mapping": True}),
        ([texts], {"truncation": True, "max_length": 9}),
        ([texts], {"add_special_tokens": False}),
        ([texts], {"split_special_tokens": True}),
        ([texts, texts[::-1]], {"return_offsets_mapping": True}),
        ([texts, texts[::-1]], {"truncation": True, "max_length": 12}),
        ([["it"] * len(texts), texts], {"truncation": "only_second", "max_length": 12}),
        ([TEXTS[0] * 50], {"truncation": True}),
        ([TEXTS[0], TEXTS[4]], {}),
        ([TEXTS[0], ""], {}),
    ):
        assert ours(*arguments, return_token_type_ids=True, **options) == dict(theirs(*arguments, **fields, **options))
    for text in texts:
        ids = theirs.encode(text)
        tokens = theirs.convert_ids_to_tokens(ids)
        assert (ours.encode(text), ours.convert_ids_to_tokens(ids)) == (ids, tokens)
        assert ours.decode(ids) == theirs.decode(ids, clean_up_tokenization_spaces=False)
        assert ours.convert_tokens_to_string(tokens) == theirs.convert_tokens_to_string(tokens)


def flags_of(tokenizer):
    return {index: repr(token) for index, token in tokenizer.added_tokens_decoder.items()}


@pytest.mark.parametrize("model", [models.SMOLLM, models.MINILM, models.SST2, models.NER, models.NLI, models.SQUAD])
def test_a_real_tokenizer_equals_that_of_transformers(model):
    folder = models.download(model)
    checkpoint = open_checkpoint(context_for(folder))
    assert isinstance(checkpoint.light_tokenizer, PlainTokenizer), checkpoint.needs_transformers
    assert_same(folder)


@pytest.mark.parametrize("name", [AS_SAVED, *CLASSES])
def test_each_class_has_the_defaults_and_steps_that_transformers_gives_it(tmp_path, name):
    assert_same(save(tmp_path, name))


@pytest.mark.parametrize("name", [AS_SAVED, *CLASSES])
def test_what_transformers_saves_is_read_as_transformers_reads_it(tmp_path, name):
    extra = {"extra_special_tokens": ["<one>", "<two>"], "image_token": "<image>", "chat_template": "{{ messages }}"}
    AutoTokenizer.from_pretrained(save(tmp_path, name), **extra).save_pretrained(tmp_path)
    assert_same(tmp_path)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("name", [AS_SAVED, *CLASSES])
def test_random_settings_have_the_effect_that_they_have_in_transformers(tmp_path, name, seed):
    rng = random.Random(f"{name}{seed}")

    def token(content):
        return {"content": content} | {flag: rng.random() < 0.4 for flag in FLAGS}

    switches = ("add_prefix_space", "legacy", "do_lower_case", "strip_accents", "tokenize_chinese_chars")
    choices = dict.fromkeys((*switches, "trim_offsets", "add_bos_token", "add_eos_token"), (True, False))
    choices |= dict.fromkeys(("padding_side", "truncation_side"), ("left", "right"))
    choices |= {
        "model_max_length": (16, 512),
        "eos_token": ("<eos>", token("</s>") | {"__type": "AddedToken"}),
        "pad_token": ("<pad>", None),
        "additional_special_tokens": (["<new>", "<mask>"], []),
        "extra_special_tokens": ({}, {"image_token": "<image>"}, ["<other>"]),
    }
    settings = {key: rng.choice(values) for key, values in choices.items() if rng.random() < 0.5}
    backend = small_backend(KINDS[name][1])
    size = backend.get_vocab_size()
    if seed % 2:
        listed = dict(enumerate(MARKS)) | {size: "<tool>", size + 1: "Hello"}
        settings["added_tokens_decoder"] = {index: token(content) for index, content in listed.items()}
    save(tmp_path, name, **settings)
    if rng.random() < 0.5:
        roles = {"mask_token": token("<mask>"), "bos_token": "<bos>", "additional_special_tokens": ["<tool>"]}
        write_json(tmp_path, special_tokens_map=roles, added_tokens={"<tool>": size})
    if rng.random() < 0.5:
        backend.enable_truncation(7, direction=rng.choice(["left", "right"]))
        backend.enable_padding(direction=rng.choice(["left", "right"]), pad_id=1, pad_token="<pad>", length=30)
    if rng.random() < 0.4:
        backend.post_processor = None
    backend.save(str(tmp_path / "tokenizer.json"))
    assert_same(tmp_path)


@pytest.mark.parametrize("model_type", [*FAMILIES, *ENCODER_FAMILIES])
def test_a_missing_or_wrong_class_is_overruled_as_transformers_overrules_it(tmp_path, model_type):
    name = next((name for name, (usual, _) in KINDS.items() if usual == model_type), "GPT2Tokenizer")
    is_bpe = KINDS[name][1] in ("bytes", "pieces")
    for declared in (None, "PreTrainedTokenizerFast", *["LlamaTokenizerFast", "GPT2Tokenizer"] * is_bpe):
        save(tmp_path, name, model_type, tokenizer_class=declared)
        ours, theirs = plain(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
        assert ours(TEXTS)["input_ids"] == theirs(TEXTS)["input_ids"], declared
        assert ours.special_tokens_map == theirs.special_tokens_map, declared


@pytest.mark.parametrize("settings", [{}, {"do_lower_case": False}])
def test_a_bert_tokenizer_needs_only_its_list_of_words(tmp_path, settings):
    (save(tmp_path, "BertTokenizer", **settings) / "tokenizer.json").unlink()
    small_backend("words").model.save(str(tmp_path))
    assert_same(tmp_path)


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        ({"tokenizer_config": {"tokenizer_class": "T5TokenizerFast"}}, "its tokenizer is a T5Tokenizer"),
        ({"tokenizer_config": {"auto_map": {"AutoTokenizer": ["own.Own", None]}}}, "has auto_map"),
        ({"tokenizer_config": {"split_special_tokens": True}}, "has split_special_tokens"),
        ({"tokenizer_config": {"fix_mistral_regex": True}}, "has fix_mistral_regex"),
        ({"tokenizer_config": {"tokenizer_class": "BertTokenizer"}}, "needs a vocabulary for WordPiece"),
        ({"tokenizer_config": {"eos_token": 2}}, "a special token is not text"),
        ({"special_tokens_map": {"image_token": "<image>"}}, "special_tokens_map.json has image_token"),
    ],
)
def test_files_that_might_be_read_otherwise_are_left_to_transformers(tmp_path, files, reason):
    write_json(save(tmp_path, AS_SAVED), **files)
    with pytest.raises(NeedsTransformersError, match=reason):
        plain(tmp_path)


def opened(folder, config=None, **environ):
    write_json(folder, config=models.TINY | {"model_type": "llama"} | (config or {}))
    return open_checkpoint(context_for(folder, **environ))


@pytest.mark.parametrize(
    ("settings", "config", "reason"),
    [
        ({"split_special_tokens": True}, {}, "tokenizer_config.json has split_special_tokens"),
        ({"tokenizer_class": "GPTNeoXTokenizer"}, {}, "its tokenizer is a GPTNeoXTokenizer"),
        ({}, {"auto_map": {"AutoModel": "own.Own"}}, "the model brings its own code"),
    ],
)
def test_a_checkpoint_then_has_the_tokenizer_of_transformers_and_the_reason(tmp_path, settings, config, reason):
    checkpoint = opened(save(tmp_path, AS_SAVED, **settings), config, OPTION_TRUST_REMOTE_CODE="true")
    assert checkpoint.light_tokenizer is checkpoint.tokenizer
    assert checkpoint.needs_transformers == reason


@pytest.mark.parametrize("name", [AS_SAVED, "GPT2Tokenizer"])
@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("tokenizer.json", b""),
        ("tokenizer.json", b'{"version": "1.0", "model": {"vocab": {"a'),
        ("tokenizer.json", b"version https://git-lfs.github.com/spec/v1"),
        ("tokenizer.json", b'{"added_tokens": [], "model": {"type": "BPE", "vocab": {}, "merges": []}}'),
        ("tokenizer.json", None),
        ("tokenizer_config.json", b"{"),
        ("tokenizer_config.json", b"[]"),
        ("special_tokens_map.json", b"\xff\x00"),
    ],
)
def test_damaged_files_are_refused_with_a_remedy(tmp_path, name, file, content):
    (save(tmp_path, name) / file).unlink(missing_ok=True)
    if content is not None:
        (tmp_path / file).write_bytes(content)
    with pytest.raises(StartupError, match=r"Save the model's tokenizer|Correct its JSON") as refusal:
        _ = opened(tmp_path).light_tokenizer
    assert str(tmp_path) in str(refusal.value)


def test_a_json_file_may_be_missing_or_have_a_byte_order_mark(tmp_path):
    path = tmp_path / "file.json"
    assert (read_json(path, dict), read_json(path, list)) == ({}, [])
    path.write_text('{"é": 1}', "utf-8-sig")
    assert read_json(path, dict) == {"é": 1}
    with pytest.raises(StartupError, match=r"Cannot read .*file.json: Expected `array`"):
        read_json(path, list)
