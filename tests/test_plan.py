"""`check` passes exactly the deployments that start. Both run in this process, to import torch only once."""

import contextlib
import json
import os
import shutil
import sys
from unittest import mock

import pytest
import torch
import transformers
from hypothesis import example, given, settings, strategies as st
from safetensors.torch import load_file, save_file

from rollserve.check import deployment
from rollserve.config.deployment import Flags, load_deployment
from rollserve.errors import StartupError
from rollserve.frontend.fleet.placement import Placer
from rollserve.handlers.backend import LoadContext
from rollserve.handlers.staging import Staging
from rollserve.host import Host
from rollserve.worker.djl import wrapped
from rollserve.worker.plan import make_plan
from tests.backends.tiny import VOCAB_SIZE, save_tiny_checkpoint
from tests.support.deploy import write
from tests.support.loading import probe_here

HOST = Host(1)
NO_GQA = {"head_dim": ..., "num_key_value_heads": ...}
MODELS = {
    "native": ("llama", {}),
    "native with biases": ("qwen2", {"tie_word_embeddings": True}),
    "torch": ("gpt2", NO_GQA),
    "experts": ("mixtral", {"num_local_experts": 2}),
    "fallback": ("bloom", NO_GQA),
    "encoder-decoder": ("t5", NO_GQA | {"d_ff": 32, "decoder_start_token_id": 0}),
    "classifier": ("bert", NO_GQA),
    "embedder": ("bert", NO_GQA),
}


def edit(name, **changes):
    def apply(folder):
        with contextlib.suppress(
            OSError, ValueError, TypeError
        ):  # An earlier change may have removed or broken the file.
            (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | changes))

    return apply


def remove(name):
    return lambda folder: (folder / name).unlink(missing_ok=True)


def tensors(change):
    def apply(folder):
        if (file := folder / "model.safetensors").exists():
            save_file(change(load_file(file)), file)

    return apply


def pickle_weights(folder):
    if (file := folder / "model.safetensors").exists():
        torch.save(load_file(file), folder / "pytorch_model.bin")
        file.unlink()


def shard_weights(folder):
    if (file := folder / "model.safetensors").exists():
        index = {"metadata": {}, "weight_map": dict.fromkeys(load_file(file), "part.safetensors")}
        write(folder, {"model.safetensors.index.json": json.dumps(index)})
        file.rename(folder / "part.safetensors")


# Every model starts after any of these.
HARMLESS = {
    "pickled weights": pickle_weights,
    "sharded weights": shard_weights,
    "an unused tensor": tensors(lambda all_: all_ | {"extra.weight": torch.zeros(2)}),
    "16-bit weights": tensors(lambda all_: {name: tensor.bfloat16() for name, tensor in all_.items()}),
    "no generation config": remove("generation_config.json"),
    "no chat template": remove("chat_template.jinja"),
    "a handler": lambda folder: write(folder, {"model.py": "def handle(inputs): pass"}),
    "a script": lambda folder: write(folder, {"code/inference.py": "def model_fn(model_dir): pass"}),
    "a formatter": lambda folder: write(
        folder, {"model.py": "def write(reply): pass\nwrite.is_output_formatter = True"}
    ),
}
CHANGES = HARMLESS | {
    "a missing tensor": tensors(lambda all_: dict(sorted(all_.items())[1:])),
    "a transposed tensor": tensors(lambda all_: {n: t.T.contiguous() if t.dim() == 2 else t for n, t in all_.items()}),
    "packed tensors": tensors(lambda all_: {n.replace("proj.weight", "proj.qweight"): t for n, t in all_.items()}),
    "no weights": remove("model.safetensors"),
    "no shard": remove("part.safetensors"),
    "no config": remove("config.json"),
    "no tokenizer": remove("tokenizer.json"),
    **{
        f"{name}={value}": edit("config.json", **{name: value})
        for name, values in {
            "intermediate_size": [64, None],
            "hidden_size": [48, "wide"],
            "num_hidden_layers": [1, 3],
            "num_attention_heads": [0, 5],
            "num_key_value_heads": [3],
            "vocab_size": [100, 300],
            "hidden_act": ["relu", "unknown"],
            "tie_word_embeddings": [True, False],
            "attention_bias": [True],
            "model_type": ["unknown", "mistral", "vit"],
            "architectures": [None, ["BertForQuestionAnswering"]],
            "rope_parameters": [{"rope_type": "unknown"}, {"rope_type": "linear"}],
            "quantization_config": [{"quant_method": "unknown"}, {"quant_method": "awq", "bits": 4}, {"bits": 4}],
        }.items()
        for value in values
    },
    **{
        f"{name} holds {text!r:.30}": lambda folder, name=name, text=text: write(folder, {name: text})
        for name, texts in {
            "config.json": ["{", "[]"],
            "generation_config.json": ["{", '{"max_new_tokens": -1}', "{}"],
            "tokenizer_config.json": ["{"],
            "modules.json": ["{", '[{"type": "Pooling", "path": "absent"}]', '[{"type": "Dense", "path": "x"}]', "[1]"],
            "sentence_bert_config.json": ["["],
            "model.py": ["", "def handle(): pass", "def input_fn(): pass"],
            "code/inference.py": ["", "def predict_fn(data, model): pass"],
        }.items()
        for text in texts
    },
}
SETTINGS = [
    *(f"option.runner={name}" for name in ("native", "torch", "fallback", "fast")),
    *(f"option.task={name}" for name in ("text-generation", "text-embedding", "text-ranking", "fill-mask", "dancing")),
    *(f"option.task={name}" for name in ("summarization", "image-classification", "automatic-speech-recognition")),
    *(f"option.entryPoint={name}" for name in ("huggingface", "sagemaker", "trtllm", "absent.py")),
    *("option.quantize=int8", "option.quantize=awq", "option.dtype=bf16", "option.dtype=wide"),
    *("option.max_model_len=64", "option.max_model_len=256", "option.max_model_len=9999"),
    *("option.kv_cache_mb=0.001", "option.kv_cache_mb=0.1", "option.kv_cache_mb=99999999"),
    *("option.rolling_batch=disable", "batch_size=2", "option.chat_template=absent.jinja", "load_on_devices=3"),
]


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folders = {}
    for name, (model_type, overrides) in MODELS.items():
        folder = folders[name] = save_tiny_checkpoint(tmp_path_factory.mktemp("original"), model_type, **overrides)
        if model_type == "bert":
            kind = transformers.BertForSequenceClassification if name == "classifier" else transformers.BertModel
            kind(transformers.AutoConfig.from_pretrained(folder, vocab_size=VOCAB_SIZE)).save_pretrained(folder)
    write(folders["embedder"], {"modules.json": "[]"})
    return folders


@contextlib.contextmanager
def as_a_worker():
    """Planning changes the process that it runs in, which is otherwise a worker's own."""
    with (
        contextlib.chdir("."),
        mock.patch.dict(os.environ),
        mock.patch.multiple(sys, path=list(sys.path), dont_write_bytecode=sys.dont_write_bytecode),
        mock.patch.object(wrapped, "worker_state", wrapped.WorkerState()),
        mock.patch.object(deployment, "run_probe", probe_here),
    ):
        yield
    for name in ("model", "inference"):
        sys.modules.pop(name, None)


def blockers(folder):
    with as_a_worker():
        report = deployment.check_deployment(Flags(model=str(folder)), {}, HOST)
    findings = [finding for section in (report.server, *report.models) for finding in section.findings]
    return [finding.message for finding in findings if finding.level == "blocker"]


def refusal(folder):
    """Why the server would not start. Anything but a StartupError would reach the user as a traceback."""
    with as_a_worker():
        try:
            (model,) = load_deployment(Flags(model=str(folder)), {}).models
            placer = Placer(HOST, {})
            groups = placer.groups(model.settings)
            service = make_plan(LoadContext(model, placer.place(groups[0], groups), len), Staging()).load()
            with contextlib.closing(service):
                service.start(None)
        except StartupError as error:
            return [" ".join(str(error).split())]
    return []


@settings(max_examples=int(os.environ.get("PLAN_EXAMPLES", 150)))
@given(
    model=st.sampled_from(list(MODELS)),
    changes=st.lists(st.sampled_from(list(HARMLESS)) | st.sampled_from(list(CHANGES)), max_size=2),
    lines=st.lists(st.sampled_from(SETTINGS), max_size=2),
)
@example("native", ["intermediate_size=64"], [])
@example("native", ["quantization_config={'quant_method': 'unknown'}", "packed tensors"], [])
@example("torch", [], ["option.max_model_len=256", "option.kv_cache_mb=0.1"])
def test_check_passes_exactly_what_starts(originals, tmp_path_factory, model, changes, lines):
    folder = shutil.copytree(originals[model], tmp_path_factory.mktemp("plan") / "model")
    for change in changes:
        CHANGES[change](folder)
    write(folder, {"serving.properties": "\n".join(lines)})
    found = blockers(folder)
    assert found == refusal(folder)
    assert not found or lines or not HARMLESS.keys() >= set(changes)
