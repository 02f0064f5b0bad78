"""A GGUF file's tokenizer gives llama.cpp's tokens, and decodes them back."""

import io
import json
import random

import gguf
import numpy as np
import pytest
import sentencepiece
from gguf import TokenType

from benchmarks.quality import PROSE
from rollserve.errors import StartupError
from rollserve.handlers.checkpoint import gguf_tokenizer
from rollserve.handlers.checkpoint.opening import open_checkpoint
from tests.support import llama_cpp, models
from tests.support.loading import context_for

PIECES = [
    *("Hello", " world", "it's", "I'LL", "don't", "camelCase", "HTTPServer", " the", "ing", "the river", "a", "I"),
    *(" ", "  ", "    ", "\n", "\n\n", "\r\n", "\t", "1", "23", "1234567", "3.14", ".", "...", "!?", "/", "://", "-"),
    *("é", "naïve", "Ж", "привет", "日本語", "🙂", "👩‍💻", "<|im_start|>", "<|im_end|>", "<think>", "<|im_", "<s>"),
]
TEXTS = [PROSE.read_text()[:1500], *("".join(random.Random(i).choices(PIECES, k=1 + i % 9)) for i in range(150))]


def write_vocabulary(path, tokens, types, architecture="llama", **keys):
    """The smallest model that llama.cpp loads, around this vocabulary."""
    writer = gguf.GGUFWriter(path, architecture)
    sizes = {"context_length": 256, "embedding_length": 16, "block_count": 1, "feed_forward_length": 16}
    for key, size in (sizes | {"attention.head_count": 1}).items():
        writer.add_uint32(f"{architecture}.{key}", size)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    for name, value in keys.items():
        getattr(writer, f"add_{name}")(value)
    shapes = {"token_embd": (len(tokens), 16), "output_norm": 16, "blk.0.attn_norm": 16, "blk.0.ffn_norm": 16}
    parts = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
    for name, shape in (shapes | {f"blk.0.{part}": (16, 16) for part in parts}).items():
        writer.add_tensor(f"{name}.weight", np.zeros(shape, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_bpe(path, pre, **keys):
    """SmolLM2's vocabulary, with merges added that only some ways of splitting allow."""
    model = json.loads((models.download(models.SMOLLM) / "tokenizer.json").read_text())["model"]
    extra = ["2 3", "1 23", "4 5", "45 6", "123 456", ". Ċ", "' LL", "l C", "! /"]
    merges = [pair if isinstance(pair, str) else " ".join(pair) for pair in model["merges"]]
    new = dict.fromkeys(word for pair in extra if (word := pair.replace(" ", "")) not in model["vocab"])
    tokens = [*model["vocab"], *new, "camelCase", "<think>"]
    types = [TokenType.CONTROL if index < 17 else TokenType.NORMAL for index in range(len(tokens) - 1)]
    own = {"tokenizer_model": "gpt2", "tokenizer_pre": pre, "token_merges": [*extra, *merges]}
    return write_vocabulary(
        path, tokens, [*types, TokenType.USER_DEFINED], **own, bos_token_id=1, eos_token_id=0, **keys
    )


def write_sentencepiece(path, **keys):
    options = {"model_type": "bpe", "vocab_size": 700, "byte_fallback": True, "remove_extra_whitespaces": False}
    lines = iter(PROSE.read_text().splitlines())
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=lines, model_writer=(model := io.BytesIO()), minloglevel=2, **options
    )
    trained = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    added = {"<|im_start|>": TokenType.CONTROL, "<|im_end|>": TokenType.CONTROL, "<think>": TokenType.USER_DEFINED}
    types = [
        TokenType.UNKNOWN,
        TokenType.CONTROL,
        TokenType.CONTROL,
        *[TokenType.BYTE] * 256,
        *[TokenType.NORMAL] * 441,
    ]
    scores = [*map(trained.get_score, range(700)), *[-1000.0] * 3]
    tokens = [*map(trained.id_to_piece, range(700)), *added]
    return write_vocabulary(
        path, tokens, [*types, *added.values()], tokenizer_model="llama", token_scores=scores, **keys
    )


def assert_tokens_equal_llama_cpps(file):
    tokenizer = open_checkpoint(context_for(file)).tokenizer
    with llama_cpp.server(file) as client:
        for text in TEXTS:
            assert tokenizer.encode(text) == client.tokenize(text), repr(text)
    for text in (text for text in TEXTS if "<" not in text):
        assert tokenizer.decode(tokenizer.encode(text), skip_special_tokens=True) == text


@llama_cpp.needed
@pytest.mark.parametrize("pre", {way: name for name, way in reversed(gguf_tokenizer._SPLITTINGS.items())}.values())
def test_byte_level_vocabularies(tmp_path, pre):
    assert_tokens_equal_llama_cpps(write_bpe(tmp_path / "model.gguf", pre))


@llama_cpp.needed
@pytest.mark.parametrize("keys", [{}, {"add_space_prefix": False, "add_bos_token": False, "add_eos_token": True}])
def test_sentencepiece_vocabularies(tmp_path, keys):
    assert_tokens_equal_llama_cpps(write_sentencepiece(tmp_path / "model.gguf", **keys))


def test_end_tokens_and_templates_come_from_the_file(tmp_path):
    templates = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "{{ tools }}"}]
    model = open_checkpoint(
        context_for(write_sentencepiece(tmp_path / "a.gguf", eot_token_id=700, chat_template=templates))
    )
    assert model.eos_token_ids == {2, 700, 701}
    assert model.tokenizer.chat_template == {"default": "plain", "tool_use": "{{ tools }}"}


def test_a_way_of_splitting_that_we_do_not_know_is_refused(tmp_path):
    with pytest.raises(StartupError, match=r"tokenizer\.ggml\.pre is viking.*original repository"):
        open_checkpoint(context_for(write_bpe(tmp_path / "model.gguf", "viking"))).check_text()
