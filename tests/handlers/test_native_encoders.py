"""Embedders and classifiers on the native runner, against the same models with option.runner=torch."""

import functools
import json
import os

import numpy as np
import pytest
import torch
from safetensors.torch import load, save

from rollserve.engine.runners.native.encoder import NativeEncoder
from rollserve.errors import StartupError
from rollserve.handlers.choice import plan_backend
from tests.support import models
from tests.support.encoders import (
    BODY,
    ENCODERS,
    FAMILIES,
    POSITIONS,
    TEXT_HEAD,
    TOKEN_HEAD,
    byte_pieces,
    save_encoder,
    word_pieces,
)
from tests.support.loading import context_for
from tests.support.predictions import Answering

TEXT = "Anna and Hans live in Paris, near 你 Bonn!"
LONG = "Many words in a row. " * 20
TEXTS = [TEXT, "Hi", "", " ", "a [PAD] b [SEP] <pad> c"]
PAIR = {"text": "Who is in Paris?", "text_pair": TEXT}
WORDS = ["Anna", "lives", "in", "New York"]
EMBEDS = {"HF_TASK": "text-embedding"}
STRATEGIES = ("none", "simple", "first", "average", "max")

SENTENCES = [
    "Berlin has about 3.7 million inhabitants, which makes it the largest city in Germany.",
    "Berlin is well known for its museums and its night life.",
    "Around eight million people live in New York City.",
    "The recipe calls for two eggs, a cup of flour and a pinch of salt.",
    "How do I reset the password of my router?",
    "Shares fell 4% on Tuesday after the company cut its forecast for the year.",
    "Hi",
]


def runs_natively(served):
    return isinstance(served.backend.pipeline.model, NativeEncoder)


def assert_alike(actual, expected):
    if isinstance(expected, float):
        assert actual == pytest.approx(expected, abs=1e-4)
    elif isinstance(expected, dict):
        assert isinstance(actual, dict)
        assert list(actual) == list(expected)
        assert_alike(list(actual.values()), list(expected.values()))
    elif isinstance(expected, list):
        assert isinstance(actual, list)
        assert len(actual) == len(expected)
        for each, wanted in zip(actual, expected, strict=True):
            assert_alike(each, wanted)
    else:
        assert actual == expected


class Both:
    """One model, on each of the two runners."""

    def __init__(self, folder, **environ):
        self.native, self.torch = Answering(folder, **environ), Answering(folder, OPTION_RUNNER="torch", **environ)
        assert runs_natively(self.native)
        assert not runs_natively(self.torch)

    def agree(self, inputs, **parameters):
        body = {"inputs": inputs, "parameters": parameters}
        expected = self.torch(body)
        assert "error" not in expected
        assert_alike(self.native(body), expected)
        return expected

    def refuse(self, inputs, **parameters):
        """Returns the reason, which is the same from both."""
        body = {"inputs": inputs, "parameters": parameters}
        expected = self.torch(body)
        assert self.native(body) == expected
        return expected["error"]


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    @functools.cache
    def both(family, head, length=POSITIONS - 5):
        folder = tmp_path_factory.mktemp(family)
        tokenizer = byte_pieces if family == "roberta" else word_pieces
        has_types = family in ("bert", "xlm-roberta")
        names = ["input_ids", "attention_mask", *["token_type_ids"] * has_types]
        save_encoder(folder, family, head, tokenizer(model_max_length=length, model_input_names=names))
        return Both(folder, **EMBEDS if head is BODY else {})

    return both


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_embeds_natively(both, family):
    served = both(family, BODY)
    served.agree([*TEXTS, LONG], normalize=False)
    served.agree([*TEXTS, LONG], add_special_tokens=False, truncation_direction="left")
    assert "takes at most 195" in served.refuse(LONG, truncate=False)


@pytest.mark.parametrize("family", ["bert", "qwen3"])
@pytest.mark.parametrize("pooling", ["cls", "last-token"])
def test_one_state_is_pooled_from_either_end(tmp_path, family, pooling):
    save_encoder(tmp_path, family)
    served = Both(tmp_path, POOLING=pooling, **EMBEDS)
    served.agree(TEXTS, normalize=False)
    served.agree(TEXTS, add_special_tokens=False)


@pytest.mark.parametrize("family", ENCODERS)
def test_each_family_classifies_natively(both, family):
    both(family, TEXT_HEAD).agree([*TEXTS, PAIR], top_k=None, function_to_apply="none")
    both(family, TOKEN_HEAD).agree(TEXTS, ignore_labels=[])


@pytest.mark.parametrize(
    "parameters",
    [
        {},
        *({"top_k": count} for count in (None, 0, 1, 2, 99)),
        *({"function_to_apply": name, "top_k": 3} for name in ("sigmoid", "SOFTMAX", "none", "default")),
        {"return_all_scores": True},
        {"return_all_scores": False},
        {"return_all_scores": True, "top_k": 2},
        {"truncation": True, "max_length": 9},
        {"truncation": False, "max_length": 9},
        {"truncation": "do_not_truncate", "max_length": 9},
        {"max_length": 9},
        {"max_length": 9, "padding": True},
        {"max_length": 90, "padding": "max_length"},
        {"return_token_type_ids": False},
        {"split_special_tokens": True},
    ],
    ids=json.dumps,
)
def test_text_classification_reads_its_parameters_as_on_torch(both, parameters):
    for inputs in (TEXT, [TEXT], TEXTS, PAIR, [PAIR, "Hi"]):
        both("bert", TEXT_HEAD).agree(inputs, **parameters)


@pytest.mark.parametrize(
    ("inputs", "parameters"),
    [
        (TEXT, {"text_pair": "Hi"}),
        ({"text": "Hi", "text_pair": ""}, {}),
        ({"text": "", "text_pair": "Hi"}, {}),
        ({"text": "Hi", "text_pair": None}, {}),
        (PAIR | {"truncation": True, "max_length": 9}, {}),
        (PAIR, {"truncation": "only_first", "max_length": 40}),
        (PAIR, {"truncation": "only_second", "max_length": 20}),
        (PAIR, {"add_special_tokens": False}),
        ([[["Who?", TEXT]]], {}),
        (LONG, {"truncation": True}),
    ],
)
def test_pairs_and_long_texts_are_classified_as_on_torch(both, inputs, parameters):
    both("bert", TEXT_HEAD).agree(inputs, **parameters)


@pytest.mark.parametrize(
    "config",
    [{"problem_type": "multi_label_classification"}, {"problem_type": "regression"}, {"id2label": {0: "good"}}],
)
def test_the_config_chooses_the_function_of_the_scores(tmp_path, config):
    save_encoder(tmp_path, "bert", TEXT_HEAD, **config)
    Both(tmp_path).agree(TEXTS, top_k=None)


@pytest.mark.parametrize("family", ["bert", "roberta", "mpnet"])
def test_a_text_that_is_too_long_to_classify_is_refused_as_on_torch(both, family):
    assert '"truncation": true' in both(family, TEXT_HEAD).refuse(LONG)


@pytest.mark.parametrize("head", [TEXT_HEAD, TOKEN_HEAD])
@pytest.mark.parametrize("inputs", [[], [1], [None]])
def test_inputs_without_a_text_are_refused_as_on_torch(both, head, inputs):
    assert both("bert", head).refuse(inputs)


@pytest.mark.parametrize("family", ["bert", "roberta"])
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.filterwarnings("ignore:Tokenizer does not support real words")
def test_entities_are_grouped_as_on_torch(both, family, strategy):
    agree = functools.partial(both(family, TOKEN_HEAD, 48).agree, aggregation_strategy=strategy)
    assert agree(TEXT)
    agree([TEXT])
    agree([*TEXTS, LONG], ignore_labels=[])
    agree(TEXT, ignore_labels=["PER", "B-PER", "I-LOC"])
    agree([WORDS, WORDS[:1]], is_split_into_words=True)
    agree([WORDS], is_split_into_words=True, delimiter="--")
    for stride in (0, 7) if strategy != "none" else ():
        entities, _ = agree([LONG, TEXT], stride=stride, ignore_labels=[])
        assert entities[-1]["end"] >= len(LONG.rstrip())
        agree([LONG], stride=stride)
        agree([WORDS * 6], stride=stride, is_split_into_words=True)


def test_the_other_parameters_of_token_classification(both):
    served = both("bert", TOKEN_HEAD, 48)
    served.agree(TEXT, grouped_entities=True)
    served.agree(TEXT, grouped_entities=True, ignore_subwords=True)
    served.agree(TEXT, aggregation_strategy="MAX")
    served.agree(LONG, stride=5, ignore_labels=[])
    served.agree("a b", offset_mapping=[[[0, 0], [0, 2], [2, 3], [0, 0]]], ignore_labels=[])
    assert "Lower parameters.stride" in served.refuse(LONG, stride=46, aggregation_strategy="simple")
    ungrouped = {"inputs": LONG, "parameters": {"stride": 5, "aggregation_strategy": "none"}}
    assert "Choose an aggregation_strategy" in served.native(ungrouped)["error"]


@pytest.mark.parametrize("inputs", ["New York", ["Anna"], [[]], [["", "Anna"]]], ids=json.dumps)
def test_one_word_or_none_is_tagged_as_on_torch(both, inputs):
    both("bert", TOKEN_HEAD, 48).agree(inputs, is_split_into_words=True, ignore_labels=[])


def test_a_script_calls_the_pipelines_as_it_would_those_of_transformers(both):
    calls = [
        *((TEXT_HEAD, inputs, options) for inputs in (TEXT, [TEXT], PAIR) for options in ({}, {"top_k": 2})),
        *((TOKEN_HEAD, inputs, {}) for inputs in (TEXT, [TEXT])),
        *((TOKEN_HEAD, inputs, {"is_split_into_words": True}) for inputs in (WORDS, [WORDS])),
    ]
    for head, inputs, options in calls:
        served = both("bert", head)
        expected = json.loads(json.dumps(served.torch.backend.pipeline(inputs, **options), default=float))
        assert_alike(served.native.backend.pipeline(inputs, **options), expected)


@pytest.mark.parametrize("head", [TEXT_HEAD, TOKEN_HEAD])
def test_a_tokenizer_with_more_tokens_than_its_model_is_refused(tmp_path, head):
    save_encoder(tmp_path, "bert", head, vocab_size=133)
    with pytest.raises(StartupError, match="token ids up to 133, and the model has only 133 embeddings"):
        Answering(tmp_path)


def test_a_pair_is_refused_by_a_model_with_one_token_type(tmp_path):
    save_encoder(tmp_path, "bert", TEXT_HEAD, type_vocab_size=1)
    assert "token type 1, and this model has embeddings for only 1" in Answering(tmp_path)({"inputs": PAIR})["error"]


def change_tensors(folder, changes):
    file = folder / "model.safetensors"
    tensors = load(file.read_bytes()) | changes
    file.write_bytes(save({name: each for name, each in tensors.items() if each is not None}, {"format": "pt"}))


def change_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


DOWN = "bert.encoder.layer.1.output.dense.weight"


@pytest.mark.parametrize("environ", [{}, EMBEDS], ids=["classifier", "embedder"])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: change_tensors(folder, {DOWN: None}), "layer.1.output.dense.weight"),
        (lambda folder: change_tensors(folder, {DOWN: torch.zeros(48, 99)}), "layer.1.output.dense.weight"),
        (lambda folder: change_config(folder, vocab_size=300), "word_embeddings"),
        (lambda folder: change_config(folder, max_position_embeddings=300), "position_embeddings"),
        (lambda folder: change_config(folder, num_hidden_layers=3), "layer.2"),
        (lambda folder: os.truncate(folder / "model.safetensors", 50_000), "model.safetensors"),
    ],
)
def test_a_damaged_checkpoint_is_refused_by_what_is_wrong(tmp_path, environ, damage, message):
    save_encoder(tmp_path, "bert", TEXT_HEAD)
    damage(tmp_path)
    with pytest.raises(StartupError, match=message):
        Answering(tmp_path, **environ)


@pytest.mark.parametrize("changes", [{"classifier.weight": None}, {"classifier.bias": torch.zeros(4)}])
def test_a_damaged_head_is_refused(tmp_path, changes):
    save_encoder(tmp_path, "bert", TEXT_HEAD)
    change_tensors(tmp_path, changes)
    with pytest.raises(StartupError, match=next(iter(changes))):
        Answering(tmp_path)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"hidden_act": "mish"}, "mish"),
        ({"num_attention_heads": 2}, "head size of 24"),
        ({"is_decoder": True}, "is_dec"),
    ],
)
def test_what_the_kernels_lack_goes_to_torch_and_cannot_be_quantized(tmp_path, changes, reason):
    save_encoder(tmp_path, "bert", TEXT_HEAD, **changes)
    plan = plan_backend(context_for(tmp_path))
    assert plan.runner == "pipeline"
    assert reason in plan.reasons[0]
    with pytest.raises(StartupError, match=f"int8 needs the native runner.*{reason}"):
        plan_backend(context_for(tmp_path, OPTION_QUANTIZE="int8"))


def in_both_widths(model_id, body):
    wide, narrow = (Answering(models.download(model_id), **environ) for environ in ({}, {"OPTION_QUANTIZE": "int8"}))
    assert wide.backend.pipeline.model.description.startswith("float32 weights")
    assert narrow.backend.pipeline.model.description.startswith("int8 weights")
    return np.array(wide(body)), np.array(narrow(body))


def test_int8_keeps_the_direction_of_a_real_models_vectors():
    wide, narrow = in_both_widths(models.MINILM, {"inputs": [*SENTENCES, " ".join(SENTENCES)]})
    assert (wide * narrow).sum(1).min() >= 0.995


def test_int8_keeps_the_order_of_a_real_ranker():
    body = {"query": "How many people live in Berlin?", "texts": SENTENCES[:4], "raw_scores": True}
    wide, narrow = (np.argsort(-scores[:, 0]).tolist() for scores in in_both_widths(models.RERANKER, body))
    assert narrow == wide
    assert (wide[0], wide[-1]) == (0, 3)


@pytest.mark.parametrize("parameters", [{"padding_side": "left"}, {"return_attention_mask": False}])
def test_padding_that_the_model_would_read_is_refused_with_the_remedy(both, parameters):
    padded = {"padding": "max_length", "max_length": 12, **parameters}
    assert "option.runner=torch" in both("bert", TEXT_HEAD).native({"inputs": "Hi", "parameters": padded})["error"]
