"""The native runner's encoders, against transformers."""

import random

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from rollserve.engine.runners.native import _kernels
from rollserve.engine.runners.native.encoder import NativeEncoder, NativeEncoderPlan, Output, Tokens
from rollserve.errors import InvalidRequestError
from rollserve.handlers.checkpoint.opening import open_checkpoint
from tests.support.encoders import (
    BODY,
    ENCODERS,
    FAMILIES,
    POSITIONS,
    TEXT_HEAD,
    TOKEN_HEAD,
    VOCAB_SIZE,
    save_encoder,
)
from tests.support.loading import context_for

# The longest passes MPNet's last bucket, which starts before 128 tokens, and many of ModernBERT's windows.
LENGTHS = (1, 2, 11, 12, 16, 17, 33, 190)
MODERN_EXTRAS = dict.fromkeys(("norm_bias", "attention_bias", "mlp_bias", "classifier_bias"), True)


def encoder_of(folder, output=Output.STATES, num_threads=1, **options):
    model = open_checkpoint(context_for(folder))
    plan = NativeEncoderPlan(model.light_config, model.fetch_weights(), output)
    return NativeEncoder(plan, num_threads=num_threads, **options)


def texts_for(model):
    """The second half of each has the model's last token type. Pad tokens are in one text, and begin another."""
    rng, last_type, pad_id = (
        random.Random(0),
        getattr(model.config, "type_vocab_size", 1) - 1,
        model.config.pad_token_id,
    )
    rows = [rng.choices(range(5, VOCAB_SIZE), k=length) for length in LENGTHS]
    rows += [7, pad_id, pad_id, 8, VOCAB_SIZE - 1, pad_id], [pad_id, 9]
    return [Tokens(ids, [last_type * (2 * i >= len(ids)) for i in range(len(ids))]) for ids in rows]


def reference(model, text):
    inputs = {"input_ids": text.ids, "attention_mask": [1] * len(text.ids)}
    inputs |= {"token_type_ids": text.type_ids} if any(text.type_ids) else {}
    with torch.no_grad():
        return model(**{name: torch.tensor([row]) for name, row in inputs.items()})[0][0].numpy()


def assert_as_transformers(folder, model, output, rows=slice(None)):
    texts = texts_for(model)
    expected = [reference(model, text)[rows] for text in texts]
    for instruction_set in _kernels.instruction_sets():
        encoder = encoder_of(folder, output, instruction_set=instruction_set)
        assert encoder.description.endswith(f"{instruction_set} kernels")
        for actual, wanted in zip(encoder(texts), expected, strict=True):
            np.testing.assert_allclose(actual, wanted, atol=1e-4, rtol=0, strict=True, err_msg=instruction_set)


@pytest.mark.parametrize("family", FAMILIES)
def test_states_are_those_of_transformers(tmp_path, family):
    model = save_encoder(tmp_path, family)
    assert_as_transformers(tmp_path, model, Output.STATES)
    if family in ENCODERS:
        assert_as_transformers(tmp_path, model, Output.FIRST_STATE, slice(1))
    else:
        assert_as_transformers(tmp_path, model, Output.LAST_STATE, slice(-1, None))


@pytest.mark.parametrize("family", ENCODERS)
@pytest.mark.parametrize(("head", "output"), [(TEXT_HEAD, Output.TEXT_SCORES), (TOKEN_HEAD, Output.TOKEN_SCORES)])
def test_scores_are_those_of_transformers(tmp_path, family, head, output):
    model = save_encoder(tmp_path, family, head)
    assert_as_transformers(tmp_path, model, output)
    assert_as_transformers(tmp_path, model.base_model, Output.STATES)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("bert", {"hidden_act": "gelu_new", "layer_norm_eps": 0.1, "type_vocab_size": 3}),
        ("bert", {"hidden_act": "silu", "num_hidden_layers": 1, "num_attention_heads": 1}),
        ("modernbert", {"classifier_pooling": "mean", "classifier_activation": "silu", "norm_eps": 0.1}),
        ("modernbert", MODERN_EXTRAS | {"global_attn_every_n_layers": 2, "local_attention": 7}),
    ],
)
def test_the_config_is_followed(tmp_path, family, changes):
    assert_as_transformers(tmp_path, save_encoder(tmp_path, family, TEXT_HEAD, **changes), Output.TEXT_SCORES)


def test_a_layer_norm_may_have_its_older_names(tmp_path):
    model, file = save_encoder(tmp_path), tmp_path / "model.safetensors"
    tensors = load_file(file).items()
    older = {name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): t for name, t in tensors}
    save_file({name: tensor.clone() for name, tensor in older.items()}, tmp_path / "older")
    (tmp_path / "older").replace(file)
    assert_as_transformers(tmp_path, model, Output.STATES)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("width", ["auto", "int8"])
def test_a_text_gets_the_same_bits_among_any_neighbours(tmp_path, family, width):
    texts, rng = texts_for(save_encoder(tmp_path, family, BODY)), random.Random(1)
    for instruction_set in _kernels.instruction_sets():
        alone, together = (
            encoder_of(tmp_path, num_threads=count, width=width, instruction_set=instruction_set) for count in (1, 2)
        )
        expected = [alone([text])[0] for text in texts]
        for count in (len(texts), 3):
            chosen = rng.sample(range(len(texts)), count)
            for index, actual in zip(chosen, together([texts[index] for index in chosen]), strict=True):
                np.testing.assert_array_equal(actual, expected[index], err_msg=instruction_set)


@pytest.mark.parametrize(
    ("ids", "type_ids", "message"),
    [
        ([], [], "is empty"),
        ([5, VOCAB_SIZE], [0, 0], f"token id {VOCAB_SIZE},"),
        ([5, 2**40], [0, 0], f"token id {2**40},"),
        ([-1, 5], [0, 0], "token id -1,"),
        ([5, 5], [0, 2], "token type 2,"),
        ([5, 5], [-1, 1], "token type -1,"),
    ],
)
def test_a_token_without_an_embedding_is_refused(tmp_path, ids, type_ids, message):
    save_encoder(tmp_path)
    with pytest.raises(InvalidRequestError, match=message):
        encoder_of(tmp_path).check(Tokens(ids, type_ids))


@pytest.mark.parametrize(
    ("family", "unused"), [("bert", 0), ("distilbert", 0), ("roberta", 2), ("xlm-roberta", 5), ("mpnet", 2)]
)
def test_a_text_may_fill_the_table_of_positions_and_no_more(tmp_path, family, unused):
    model, most = save_encoder(tmp_path, family), POSITIONS - unused
    encoder, text = encoder_of(tmp_path), Tokens([5 + i for i in range(most)], [0] * most)
    encoder.check(text)
    np.testing.assert_allclose(encoder([text])[0], reference(model, text), atol=1e-4, rtol=0)
    with pytest.raises(InvalidRequestError, match=f"has {most + 1} tokens, and this model takes at most {most}"):
        encoder.check(Tokens([5] * (most + 1), [0] * (most + 1)))


def test_a_pad_id_that_leaves_no_position_leaves_no_text(tmp_path):
    save_encoder(tmp_path, "roberta", pad_token_id=POSITIONS - 1)
    with pytest.raises(InvalidRequestError, match="takes at most 0"):
        encoder_of(tmp_path).check(Tokens([5], [0]))
