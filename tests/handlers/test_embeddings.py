"""Embedding and ranking, against sentence-transformers."""

import itertools
import json
import sys
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import save_file
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.base.modules import Dense, Normalize, Router, Transformer
from sentence_transformers.sentence_transformer import modules

from rollserve.dialects.embeddings import EmbeddingCall
from rollserve.errors import InvalidRequestError, StartupError
from rollserve.handlers.choice import plan_backend
from rollserve.handlers.huggingface import costs
from tests.support import models
from tests.support.deploy import write
from tests.support.loading import context_for
from tests.support.predictions import Answering

TEXTS = ["Hi", "", "The Quick Fox [SEP] jumps.", "Привет! 你好 😀", "many words " * 300]
PAIRS = [["What is a fox?", text] for text in TEXTS]
PROMPTS = {"query": "The query: ", "document": "doc: "}
SIZE = 16
ALL_MODES = ("lasttoken", "weightedmean", "cls", "max", "mean", "mean_sqrt_len_tokens")


def save_network(folder, model_type="bert", auto_class=transformers.AutoModel, side="right", pad=True, **config):
    """A tiny random model, with a cased vocabulary of letters."""
    letters = [chr(code) for code in range(33, 127)]
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{letter}" for letter in letters)]
    vocab = {word: index for index, word in enumerate(words)}
    options = {} if pad else {"pad_token": None}
    tokenizer = transformers.BertTokenizer(vocab, do_lower_case=False, padding_side=side, **options)
    if model_type != "bert":
        tokenizer.init_kwargs["model_input_names"] = tokenizer.model_input_names = ["input_ids", "attention_mask"]
    config = models.TINY | {"hidden_size": SIZE, "num_attention_heads": 2, "initializer_range": 0.3} | config
    torch.manual_seed(0)
    auto_class.from_config(transformers.AutoConfig.for_model(model_type, **config)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return save_network(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="module")
def minilm():
    return Answering(models.download(models.MINILM))


def network(folder, **options):
    return Transformer(str(folder), max_seq_length=40, **options)


def static(folder):
    return modules.StaticEmbedding(transformers.AutoTokenizer.from_pretrained(folder), embedding_dim=SIZE)


def save(folder, *parts, kind=SentenceTransformer, **options):
    kind(modules=list(parts), **options).save(str(folder), create_model_card=False)
    return folder


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=2e-5)


def assert_as_the_library(folder, *requests, runner="pipeline"):
    """Each text of our batch must get what the library gives it alone."""
    assert plan_backend(context_for(folder)).runner == runner
    served, reference = Answering(folder), SentenceTransformer(str(folder))
    for parameters in ({}, *requests):
        options = {name.replace("dimensions", "truncate_dim"): value for name, value in parameters.items()}
        expected = reference.encode(TEXTS, batch_size=1, normalize_embeddings=True, **options)
        assert_close(served({"inputs": TEXTS, "parameters": parameters}), expected)


def openai(served, **body):
    call = EmbeddingCall(body, served.model)
    (response,) = served.handle([call.invocation])
    if response.status != 200:
        return response.status, json.loads(response.body)["error"]
    reply = msgspec.json.decode(call.body([response.body]))
    return [item["embedding"] for item in reply["data"]], reply["usage"]["total_tokens"]


def test_a_real_model(minilm):
    reference = SentenceTransformer(str(models.download(models.MINILM)))
    assert_close(minilm({"inputs": TEXTS}), reference.encode(TEXTS))
    del reference[-1]
    assert_close(minilm({"inputs": TEXTS[0], "normalize": False}), reference.encode(TEXTS[:1]))


def test_every_pooling_mode_with_and_without_its_prompt(bert, tmp_path):
    pooling = modules.Pooling(SIZE, ALL_MODES, include_prompt=False)
    save(tmp_path, network(bert), pooling, prompts=PROMPTS, default_prompt_name="query")
    assert_as_the_library(tmp_path, {"prompt_name": "document"}, {"prompt": ""}, {"dimensions": 20})


def test_every_layer(bert, tmp_path):
    layer_norm = modules.LayerNorm(12)
    torch.nn.init.normal_(layer_norm.norm.weight)
    save(
        tmp_path,
        network(bert, config_kwargs={"output_hidden_states": True}),
        modules.WeightedLayerPooling(SIZE, 2, 1, torch.nn.Parameter(torch.tensor([1.0, 3.0]))),
        Dense(SIZE, 20, bias=False, module_input_name="token_embeddings"),
        modules.Pooling(20),
        Normalize(),
        Dense(20, 12, activation_function=torch.nn.GELU(), use_residual=True),
        modules.Dropout(),
        layer_norm,
        Normalize(),
        truncate_dim=8,
    )
    assert_as_the_library(tmp_path)


def test_the_oldest_format(bert, tmp_path):
    save_network(tmp_path / "0_Transformer")
    config = {"max_seq_length": 12, "do_lower_case": True, "config_args": {"layer_norm_eps": 0.5}}
    flags = {"pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": True, "pooling_mode_cls_token": False}
    listed = [
        {"name": kind, "path": f"{index}_{kind}", "type": f"sentence_transformers.models.{kind}"}
        for index, kind in enumerate(["Transformer", "Pooling"])
    ]
    files = {
        "modules.json": listed,
        "0_Transformer/sentence_roberta_config.json": config | {"tokenizer_args": {"truncation_side": "left"}},
        "1_Pooling/config.json": {"word_embedding_dimension": SIZE, **flags},
    }
    assert_as_the_library(write(tmp_path, {name: json.dumps(content) for name, content in files.items()}))


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("gpt2", {"side": "left"}),
        ("qwen3", {"side": "left"}),
        ("t5", {"d_ff": 8, "d_kv": 8}),
        ("bart", {"decoder_layers": 1, "decoder_attention_heads": 2, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}),
    ],
)
def test_other_families(tmp_path, model_type, options):
    base, pooling = save_network(tmp_path / "base", model_type, **options), modules.Pooling(SIZE, ALL_MODES[:2])
    runner = "native" if model_type == "qwen3" else "pipeline"
    assert_as_the_library(save(tmp_path / "model", network(base), pooling), runner=runner)


def test_a_router_with_a_static_route(bert, tmp_path):
    router = Router.for_query_document([static(bert)], [network(bert), modules.Pooling(SIZE)])
    assert_as_the_library(save(tmp_path, router, Normalize()), {"task": "query"}, {"task": "document"})
    assert "one of: query, document" in Answering(tmp_path)({"inputs": "a", "parameters": {"task": "x"}})["error"]


def test_model2vec_weights(bert, tmp_path):
    save(tmp_path, static(bert))
    weights = {"embeddings": torch.randn(9, 4), "mapping": torch.randint(9, (193,)), "weights": torch.rand(193)}
    save_file(weights, tmp_path / "model.safetensors")
    assert_as_the_library(write(tmp_path, {"config.json": '{"model_type": "model2vec"}'}))


def test_another_module_goes_to_the_library_or_is_refused_by_name(bert, tmp_path, monkeypatch):
    save(tmp_path, network(bert), modules.CNN(SIZE, 2, [1]), modules.Pooling(2), prompts=PROMPTS)
    assert_as_the_library(tmp_path, {"prompt_name": "query"}, runner="sentence-transformers")
    assert "cannot be set" in Answering(tmp_path)({"inputs": "a", "truncate": False})["error"]
    with pytest.raises(StartupError, match=r"^POOLING: .*it has a CNN module"):
        Answering(tmp_path, POOLING="cls")
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    with pytest.raises(StartupError, match=r"has a CNN module.*pip install sentence-transformers"):
        plan_backend(context_for(tmp_path))


def test_an_embedder_needs_no_pad_token(tmp_path):
    save_network(tmp_path, "llama", pad=False, pad_token_id=None)
    served = Answering(tmp_path, HF_TASK="text-embedding", POOLING="last-token")
    tokenizer, model = (kind.from_pretrained(tmp_path) for kind in (transformers.AutoTokenizer, transformers.AutoModel))
    with torch.no_grad():
        expected = [model(**tokenizer(text, return_tensors="pt"))[0][0, -1].tolist() for text in TEXTS[:4]]
    assert_close(served({"inputs": TEXTS[:4], "normalize": False}), expected)


def test_settings_replace_the_models_own_choices(bert, tmp_path):
    dense, layer_norm = Dense(SIZE, 6), modules.LayerNorm(6)
    parts = network(bert, do_lower_case=True), modules.Pooling(SIZE, "cls"), dense, layer_norm
    reference = SentenceTransformer(modules=list(parts))
    reference.max_seq_length = 12
    save(tmp_path, network(bert), modules.Pooling(SIZE), Dense(SIZE, 3), Normalize(), prompts=PROMPTS)
    save_file(dense.state_dict(), tmp_path / "linear.safetensors")
    save_file(layer_norm.state_dict(), tmp_path / "norm.safetensors")
    keys = "pooling=cls maxLength=12 doLowerCase=True dense=linear.safetensors denseActivation=Tanh normalize=false"
    write(tmp_path, {"serving.properties": "\n".join([*keys.split(), "layerNorm=norm.safetensors"])})
    assert_close(Answering(tmp_path)({"inputs": TEXTS}), reference.encode(TEXTS))


def test_teis_variables(bert, tmp_path):
    save(tmp_path, network(bert), modules.Pooling(SIZE), Dense(SIZE, 3), prompts=PROMPTS)
    (tmp_path / "2_Dense_5").mkdir()
    (dense := Dense(SIZE, 5)).save(str(tmp_path / "2_Dense_5"))
    reference = SentenceTransformer(modules=[network(bert), modules.Pooling(SIZE), dense, Normalize()])
    served = Answering(tmp_path, DENSE_PATH="2_Dense_5", DEFAULT_PROMPT="say ", AUTO_TRUNCATE="false")
    assert_close(served({"inputs": TEXTS, "truncate": True}), reference.encode(TEXTS, prompt="say "))
    assert "this model takes at most 40" in served({"inputs": TEXTS})["error"]
    named = Answering(tmp_path, DENSE_PATH="2_Dense_5", DEFAULT_PROMPT_NAME="document")
    assert_close(named({"inputs": TEXTS}), reference.encode(TEXTS, prompt="doc: "))


@pytest.mark.parametrize(
    ("environ", "message"),
    [
        ({"POOLING": "splade"}, "^POOLING: .*expected one of mean"),
        ({"DEFAULT_PROMPT_NAME": "x"}, "^DEFAULT_PROMPT_NAME: .*one of query, document"),
        ({"DEFAULT_PROMPT_NAME": "query", "DEFAULT_PROMPT": "a"}, "Remove one of the two"),
        ({"DENSE_PATH": "2_Dense"}, "^DENSE_PATH: .*no such file or folder"),
        ({"ARGS_SPARSE": "true"}, "^ARGS_SPARSE: .*sparse embeddings are not supported"),
        ({"ARGS_TOKENIZER": "org/other"}, "^ARGS_TOKENIZER: .*beside the weights"),
        ({"ARGS_MAXLENGTH": "2"}, "no room beside the special tokens"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused(bert, environ, message):
    with pytest.raises(StartupError, match=message):
        Answering(bert, HF_TASK="text-embedding", **environ)


def test_fields_of_a_request(minilm):
    text, vector = "one two three four", lambda text: minilm({"inputs": text})
    assert_close(minilm({"inputs": "x " * 400 + "y " * 254, "truncation_direction": "Left"}), vector("y " * 254))
    assert_close(openai(minilm, input=text, truncate_prompt_tokens=4)[0], vector("one two"))
    assert_close(openai(minilm, input=text, truncate_prompt_tokens=4, truncation_side="left")[0], vector("three four"))
    assert_close(openai(minilm, input=f"[CLS] {text} [SEP]", add_special_tokens=False)[0], vector(text))
    assert_close(openai(minilm, input=text, use_activation=False)[0], minilm({"inputs": text, "normalize": False}))
    assert openai(minilm, input=[text, "x " * 400], truncate_prompt_tokens=-1, embed_dtype="float32")[1] == 6 + 256
    for body, message in [
        ({"truncate": False}, "402 tokens, and this model takes at most 256"),
        ({"prompt_name": "x"}, "prompt_name must be one of"),
        ({"truncate_prompt_tokens": 300}, "this model takes 256"),
    ]:
        status, error = openai(minilm, input="x " * 400, **body)
        assert (status, message in error) == (400, True)
    assert "vectors have 384" in minilm({"inputs": "a", "dimensions": 385})["error"]
    for name, value in {"embed_dtype": "float16", "endianness": "big", "messages": [{}]}.items():
        with pytest.raises(InvalidRequestError, match=f"{name} is not supported"):
            openai(minilm, input="a", **{name: value})


def test_token_ids(minilm):
    text, tokenizer = "What is the capital of France? 😀", minilm.backend.pipeline.tokenizer
    own = [tokenizer.encode(text), tokenizer.encode(text, add_special_tokens=False)]
    assert_close(openai(minilm, input=own)[0], minilm({"inputs": [text, text]}))
    gpt2 = transformers.AutoTokenizer.from_pretrained(models.download(models.DISTILGPT2))
    for foreign in (gpt2.encode("What is the capital of France?"), [40000]):
        status, error = openai(minilm, input=foreign)
        assert (status, "check_embedding_ctx_length=False" in error) == (400, True)


def test_a_request_that_takes_too_long(minilm, monkeypatch):
    monkeypatch.setattr(costs, "time", SimpleNamespace(monotonic=itertools.count(step=100).__next__))
    assert "longer than 240 s" in minilm({"inputs": ["a"] * 200})["error"]


def test_a_real_ranker():
    folder = models.download(models.RERANKER)
    served, logits = Answering(folder), torch.tensor(CrossEncoder(str(folder)).predict(PAIRS))[:, None]
    body = {"query": PAIRS[0][0], "texts": TEXTS}
    assert_close(served(body | {"raw_scores": True, "return_text": False}), logits)
    assert_close(Answering(folder, ARGS_SIGMOID="false")(body), logits)
    assert_close(served([{"key": query, "value": text} for query, text in PAIRS]), logits.sigmoid())
    assert_close(served({"text": PAIRS[0][0], "text_pair": PAIRS[0][1]}), logits[0].sigmoid())
    assert "return_text cannot be set" in served(body | {"return_text": True})["error"]


def test_a_ranker_with_its_saved_activation_prompt_and_modules(bert, tmp_path):
    head = Dense(SIZE, 1, activation_function=None, module_output_name="scores")
    options = {"activation_fn": torch.nn.Tanh(), "prompts": PROMPTS, "default_prompt_name": "query"}
    save(tmp_path, network(bert), modules.Pooling(SIZE, "cls"), head, kind=CrossEncoder, **options)
    assert_close(Answering(tmp_path)({"inputs": PAIRS}), CrossEncoder(str(tmp_path)).predict(PAIRS)[:, None])


@pytest.mark.parametrize(
    "options",
    [
        {"pad_token_id": None},
        {"pad_token_id": None, "pad": False},
        {"pad": False},
        {"pad_token_id": 3},
        {"side": "left"},
    ],
)
def test_a_decoder_ranks_each_text_as_it_does_alone(tmp_path, options):
    save_network(tmp_path, "llama", transformers.AutoModelForSequenceClassification, num_labels=1, **options)
    served = Answering(tmp_path, ARGS_RERANKING="true", ARGS_SIGMOID="false")
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(tmp_path), served.backend.pipeline.model
    with torch.no_grad():
        expected = [model(**tokenizer([a], [b], return_tensors="pt")).logits[0].tolist() for a, b in PAIRS[:4]]
    assert_close(served({"inputs": PAIRS[:4]}), expected)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: (f / "1_Pooling/config.json").unlink(), "names no pooling mode"),
        (lambda f: (f / "2_Dense/model.safetensors").unlink(), "lacks the weights"),
        (lambda f: (f / "2_Dense/model.safetensors").write_text("x"), "Cannot load the weights"),
        (lambda f: edit(f / "1_Pooling/config.json", pooling_mode=["cls", "max"]), "cannot do text-embedding"),
        (lambda f: edit(f / "config_sentence_transformers.json", model_type="SparseEncoder"), "is a SparseEncoder"),
        (lambda f: edit(f / "tokenizer_config.json", model_max_length="40"), "Write it without quotes"),
    ],
)
def test_a_broken_model_explains_itself(bert, tmp_path, damage, message):
    damage(save(tmp_path, network(bert), modules.Pooling(SIZE), Dense(SIZE, 3)))
    with pytest.raises(StartupError, match=message):
        Answering(tmp_path)
