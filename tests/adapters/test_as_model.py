"""An adapter that is the model, or that lies beside the model's weights."""

import shutil

import pytest
import torch
from peft import IA3Config, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from rollserve.config.adapters import Adapter
from rollserve.errors import StartupError
from rollserve.handlers.checkpoint.opening import open_checkpoint
from rollserve.sampling import Sampling
from tests.backends.tiny import save_tiny_checkpoint
from tests.support import models, quantizers
from tests.support.adapters import KINDS, edit_config, edit_tensors, save_adapter, with_adapter
from tests.support.engines import run, tokens
from tests.support.loading import context_for, load_backend

PROMPT = list(range(40, 60))


def generated(backend, adapter=None):
    return tokens(run(backend.engine, [(PROMPT, Sampling(max_new_tokens=10), None, adapter)]))[0]


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    return save_tiny_checkpoint(tmp_path_factory.mktemp("tied"), dtype="bfloat16", tie_word_embeddings=True)


@pytest.mark.parametrize("kind", ["patterns", "dora", "dora vocabulary", "saved vocabulary", "saved layers"])
def test_it_gives_pefts_output_merged_or_not(tied, tmp_path, kind):
    adapter = save_adapter(tied, tmp_path, **KINDS[kind])
    expected = models.greedy(with_adapter(tied, adapter), PROMPT, 10)
    assert expected != models.greedy(models.reference_model(tied), PROMPT, 10)
    for environ in ({}, {"OPTION_DTYPE": "fp32"}, {"OPTION_RUNNER": "torch"}):
        backend = load_backend(context_for(adapter, **environ))
        assert generated(backend) == expected
        assert (backend.engine.own_adapter is None) == bool(environ)


@pytest.mark.parametrize("runner", ["native", "torch"])
def test_beside_the_weights(base, three, tmp_path, runner):
    shutil.copytree(three[0], shutil.copytree(base, tmp_path / "model"), dirs_exist_ok=True)
    edit_config(tmp_path / "model", base_model_name_or_path="/where/it/was/trained")
    backend = load_backend(context_for(tmp_path / "model", OPTION_RUNNER=runner))
    assert generated(backend) == models.greedy(with_adapter(base, three[0]), PROMPT, 10)


def test_other_adapters_go_on_top(base, three):
    backend = load_backend(context_for(three[0], OPTION_ENABLE_LORA="true"))
    merged = with_adapter(base, three[0], merge=True)
    assert generated(backend) == models.greedy(merged, PROMPT, 10)
    second = backend.adapters.load(Adapter.at("a", "", three[1]))
    assert generated(backend, second) == models.greedy(with_adapter(base, three[1], merged), PROMPT, 10)


def test_a_larger_vocabulary_and_its_tokenizer(tied, tmp_path):
    def resized():
        model = models.reference_model(tied)
        model.resize_token_embeddings(262, mean_resizing=False)
        return model

    adapter = save_adapter(tied, tmp_path, model=resized(), **KINDS["plain"])
    tokenizer = AutoTokenizer.from_pretrained(tied)
    tokenizer.add_tokens(["<a>", "<b>", "<c>"])
    tokenizer.save_pretrained(adapter)
    backend = load_backend(context_for(adapter))
    assert (backend.tokenizer.encode("<c>"), backend.engine.limits.vocab_size) == ([261], 262)
    assert generated(backend) == models.greedy(with_adapter(tied, adapter, resized()), PROMPT, 10)


@pytest.mark.parametrize("runner", ["native", "torch"])
def test_on_a_quantized_base(tmp_path, runner):
    source = save_tiny_checkpoint(tmp_path / "source", hidden_size=96, intermediate_size=128)
    _, reference = quantizers.quantize(source, tmp_path, quantizers.awq(32))
    adapter = save_adapter(reference, tmp_path / "adapter", **KINDS["plain"])
    edit_config(adapter, base_model_name_or_path="../quantized")
    backend = load_backend(context_for(adapter, OPTION_RUNNER=runner))
    assert generated(backend) == models.greedy(with_adapter(reference, adapter), PROMPT, 10)
    assert backend.engine.runner.description.startswith("AWQ int4 weights" if runner == "native" else "float32")


def test_on_a_pickled_gpt2(tmp_path):
    base = save_tiny_checkpoint(tmp_path / "base", "gpt2", num_key_value_heads=..., head_dim=...)
    adapter = save_adapter(base, tmp_path / "adapter", target_modules=["c_attn", "c_proj"], use_dora=True)
    expected = models.greedy(with_adapter(base, adapter), PROMPT, 10)
    weights = {name.removeprefix("transformer."): each for name, each in load_file(base / "model.safetensors").items()}
    torch.save(weights, base / "pytorch_model.bin")
    (base / "model.safetensors").unlink()
    assert generated(load_backend(context_for(adapter))) == expected


def test_a_classifier_whose_head_is_in_the_adapter(tmp_path):
    base = models.download(models.DISTILBERT)

    def classifier():
        return AutoModelForSequenceClassification.from_pretrained(base, num_labels=3)

    adapter = save_adapter(base, tmp_path, model=classifier(), task_type="SEQ_CLS", target_modules=["q_lin", "v_lin"])
    with torch.no_grad():
        inputs = AutoTokenizer.from_pretrained(base)("A fine film.", return_tensors="pt")
        scores = with_adapter(base, adapter, classifier())(inputs["input_ids"]).logits[0].softmax(0)
    backend = load_backend(context_for(adapter))
    (result,) = backend.predict(["A fine film."], {})
    assert result == {"label": f"LABEL_{scores.argmax()}", "score": pytest.approx(scores.max().item(), abs=1e-4)}


def test_another_library_gets_a_merged_folder(base, three, tmp_path, monkeypatch):
    monkeypatch.setenv("SERVING_DOWNLOAD_DIR", str(tmp_path))
    folder = open_checkpoint(context_for(three[0])).fetch_folder()
    expected = models.greedy(with_adapter(base, three[0]), PROMPT, 10)
    assert models.greedy(models.reference_model(folder), PROMPT, 10) == expected
    assert AutoTokenizer.from_pretrained(folder).eos_token == "</s>"


def test_another_kind_of_adapter_is_left_to_peft_in_a_pipeline(base, tmp_path):
    folder = shutil.copytree(base, tmp_path / "model")
    config = IA3Config(
        target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"], init_ia3_weights=False
    )
    get_peft_model(models.reference_model(base), config).save_pretrained(folder)
    with pytest.raises(StartupError, match="peft_type is 'IA3'"):
        load_backend(context_for(folder))
    model = load_backend(context_for(folder, OPTION_ROLLING_BATCH="disable")).pipeline.model
    assert any("ia3" in name for name, _ in model.named_parameters())


def test_refusals(base, three, tmp_path):
    adapter = shutil.copytree(three[0], tmp_path / "adapter")
    edit_tensors(adapter, lambda own: next(iter(own.values())).fill_(torch.nan))
    for runner in ("native", "torch"):
        with pytest.raises(StartupError, match=r"The adapter .* cannot be served.* not finite"):
            load_backend(context_for(adapter, OPTION_RUNNER=runner))
    edit_config(adapter, base_model_name_or_path="/where/it/was/trained")
    with pytest.raises(StartupError, match=r"adapter for /where/it/was/trained \(base_model_name_or_path"):
        load_backend(context_for(adapter))
    edit_config(adapter, base_model_name_or_path=str(save_tiny_checkpoint(tmp_path / "other", hidden_size=48)))
    with pytest.raises(StartupError, match=r"cannot be served.* has the shape"):
        load_backend(context_for(adapter))
