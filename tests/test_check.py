"""`rollserve check`: as a command where that is the point, and otherwise in process, to import torch only once."""

import io
import json
import os
import re
import shutil
import struct
import subprocess
import sys
import zipfile

import boto3
import huggingface_hub
import pytest
import torch
from huggingface_hub import constants
from transformers import AutoConfig, AutoModelForCausalLM

from rollserve import host
from rollserve.errors import StartupError
from rollserve.handlers.choice import plan_backend
from rollserve.handlers.vendor.model import vendor_plan
from rollserve.sources import outline
from tests.support import models
from tests.support.checking import lines_of
from tests.support.deploy import ECHO, djl, write
from tests.support.loading import context_for, load_backend
from tests.support.mocks import tar_gz, web_server
from tests.support.server import eventually, is_running

MB, GB = 1 << 20, 1 << 30
LLAMA_8B = {"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8}
LLAMA_8B |= {"head_dim": 128, "max_position_embeddings": 131072, "dtype": "bfloat16"}


def command(folder, *arguments, **environ):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("OPTION_", "SERVING_"))}
    own = {"CUDA_VISIBLE_DEVICES": "", "SERVING_DOWNLOAD_DIR": str(folder / "cache"), "PIP_NO_INDEX": "1"}
    line = [sys.executable, "-m", "rollserve", "check", *map(str, arguments)]
    return subprocess.run(line, cwd=folder, env=inherited | own | environ, capture_output=True, text=True)


# The command


def test_a_good_deployment_passes_without_its_weights(tmp_path):
    properties = f"option.model_id={models.SMOLLM}\noption.tensor_parallel_degree=2\noption.max_model_lenn=5"
    folder = write(tmp_path / "model", {"serving.properties": properties})
    secrets = {"SERVING_API_KEY": "hunter2", "OPTION_ENV": "PASS=hunter2"}
    done = command(tmp_path, folder, HF_HUB_CACHE=str(tmp_path / "hub"), OPTION_DTYPE="bf16", **secrets)
    text = " ".join(done.stdout.split())
    assert (done.returncode, done.stderr) == (0, ""), text
    for expected in (
        f"option.model_id={models.SMOLLM} ({folder}/serving.properties:1)",
        "option.dtype=bf16 (OPTION_DTYPE)",
        "api_key=<hidden> (SERVING_API_KEY)",
        "option.max_rolling_batch_size=32",
        "did you mean option.max_model_len?",
        "option.tensor_parallel_degree=2 is for GPUs",
        "ok entrypoint huggingface",
        "ok runner native, for text-generation",
        "ok chat the template works",
        "256 MB of weights and 360 MB of KV cache for a window of 8192 tokens",
    ):
        assert expected in text
    assert text.endswith("No blocker was found.")
    assert "hunter2" not in text
    assert {path.suffix for path in (tmp_path / "hub").glob("*/snapshots/*/*")} == {".json", ".txt"}


def script(source, **files):
    return {"code/inference.py": source, **files}


CALLED = "open(__file__ + '.called', 'w')"
CODE = {
    "hooks": (script(f"def model_fn(model_dir, context): {CALLED}"), "ok code: SageMaker hooks: model_fn from"),
    "handler": (djl(f"def handle(inputs): {CALLED}\nprint('noise')\nos.write(1, b'\\xff')"), "ok code: handle.inputs"),
    "bad_hook": (script("def model_fn(): pass"), r"blocker code: .*model_fn\(model_dir, context\)"),
    "misnamed": (script("def load_model(model_dir): pass"), "blocker code: .*none of the hooks .* load_model"),
    "bad_handler": (djl("def handle(a, b): pass"), "blocker code: .*a function of one argument"),
    "bad_import": (djl("import absent"), "blocker code: .*model.py:3: .*'absent'. Add the package to requirements"),
    "crash": (djl("print('goodbye')\nos._exit(3)"), r"ok worker: .*\nblocker worker: .*code 3 \(goodbye\)"),
    "no_python": (djl("", "option.pythonExecutable=/no/python"), "blocker worker: .*properties:1: .*cannot run"),
    "bad_value": (djl("", "batch_size=2,"), "blocker settings: .*properties:1: batch_size=2,: expected"),
}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("check")
    for name, (files, _) in CODE.items():
        write(folder / "store" / name, files)
    done = command(folder, "-s", "store", "--json")
    return folder / "store", done, json.loads(done.stdout)


@pytest.mark.parametrize("name", CODE)
def test_each_models_code_is_checked(store, name):
    (model,) = (model for model in store[2]["models"] if model["name"] == name)
    assert_says(lines_of(model["findings"]), CODE[name][1])


def test_a_blocker_fails_the_command_and_nothing_is_called_or_written(store):
    folder, done, report = store
    assert (done.returncode, done.stderr, report["ok"]) == (1, "", False)
    assert {"key": "model_store", "value": "store", "source": "--model-store"} in report["server"]["settings"]
    assert {"key": "multi_model", "value": "false", "source": "default"} in report["server"]["settings"]
    assert sum(path.is_file() for path in folder.rglob("*")) == sum(len(files) for files, _ in CODE.values())


@pytest.mark.parametrize(
    ("environ", "expected"),
    [({}, "There is no model to serve"), ({"SERVING_LOAD_MODELS": "NONE", "SERVING_CERTIFICATE_FILE": "no"}, "PEM")],
)
def test_the_servers_own_blockers(tmp_path, environ, expected):
    done = command(tmp_path, **environ)
    assert (done.returncode, done.stdout.splitlines()[-1]) == (1, "It will not start: 1 blocker.")
    assert expected in done.stdout


def test_the_probe_runs_under_the_models_interpreter(tmp_path):
    python = write(tmp_path, {"python": f'#!/bin/sh\nexec {sys.executable} -S -E "$@"'}) / "python"
    python.chmod(0o755)
    done = command(tmp_path, write(tmp_path / "model", ECHO), "--json", OPTION_PYTHON_EXECUTABLE=str(python))
    findings = lines_of(json.loads(done.stdout)["models"][0]["findings"])
    assert_says(findings, "blocker worker: .*No module named 'rollserve'.* Install this version of rollserve")


def test_a_terminal_that_cannot_show_a_setting_gets_it_escaped(tmp_path):
    folder = write(tmp_path / "model", djl("def handle(inputs): pass", "option.revision=café"))
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    done = command(tmp_path, folder, **ascii_only)
    assert (done.returncode, done.stderr) == (0, "")
    assert r"option.revision=caf\xe9" in done.stdout
    settings = json.loads(command(tmp_path, folder, "--json", **ascii_only).stdout)["models"][0]["settings"]
    assert {setting["key"]: setting["value"] for setting in settings}["option.revision"] == "café"


def test_code_that_hangs_is_ended_with_its_children(tmp_path):
    source = f"import subprocess\nopen('{tmp_path}/pid', 'w').write(str(subprocess.Popen(['sleep', '600']).pid))\n"
    folder = write(tmp_path / "model", djl(f"{source}time.sleep(600)", "option.model_loading_timeout=5"))
    report = json.loads(command(tmp_path, folder, "--json").stdout)
    assert_says(lines_of(report["models"][0]["findings"]), "unchecked worker: .*did not finish in 5 s")
    assert not report["complete"]
    eventually(lambda: not is_running(int((tmp_path / "pid").read_text())))


def test_requirements_are_installed_only_on_request_and_then_used(tmp_path):
    with zipfile.ZipFile(wheel := io.BytesIO(), "w") as archive:
        archive.writestr("bundled.py", "")
        archive.writestr("bundled-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: bundled\nVersion: 1\n")
        archive.writestr("bundled-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr("bundled-1.dist-info/RECORD", "")
    files = {"requirements.txt": "bundled", "requirements/bundled-1-py3-none-any.whl": wheel.getvalue()}
    folder = write(tmp_path / "model", djl("import bundled\ndef handle(inputs): pass") | files)
    verdicts = [command(tmp_path, folder, *flags).stdout.splitlines()[-1] for flags in ([], ["--install"], [])]
    assert verdicts == ["No blocker was found, but not everything was checked.", *["No blocker was found."] * 2]


# The checks of a checkpoint


def assert_says(text, pattern):
    assert re.search(pattern, text), text
    assert ("blocker" in pattern) == bool(re.search("^blocker", text, re.MULTILINE)), text


def save(folder, model_type="llama", **overrides):
    models.save_tiny(folder, model_type, **overrides)
    words = {"type": "WordLevel", "vocab": {word: i for i, word in enumerate("?abcdefg")}, "unk_token": "?"}
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": "{{ messages[0].content }}"}
    tokenizer = {"version": "1.0", "added_tokens": [], "model": words}
    return write(folder, {"tokenizer.json": json.dumps(tokenizer), "tokenizer_config.json": json.dumps(settings)})


@pytest.fixture
def tiny(tmp_path):
    return save(tmp_path / "tiny")


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.fixture
def large(tiny):
    """Exactly 8 GB of bf16 in Llama's tensors, as a sparse file."""
    edit(tiny / "config.json", **LLAMA_8B, intermediate_size=7168, vocab_size=32703, tie_word_embeddings=True)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tiny))
    tensors, end = {}, 0
    for name, weight in model.named_parameters():
        tensors[name] = {"dtype": "BF16", "shape": weight.shape, "data_offsets": [end, end := end + 2 * weight.numel()]}
    header = json.dumps(tensors).encode()
    with (tiny / "model.safetensors").open("wb") as file:
        file.truncate(file.write(struct.pack("<Q", len(header)) + header) + end)
    return tiny


def shard(folder):
    (folder / "model.safetensors").rename(folder / "a.safetensors")
    write(folder, {"model.safetensors.index.json": '{"weight_map": {"a": "a.safetensors", "b": "b.safetensors"}}'})


@pytest.mark.parametrize(
    ("damage", "environ", "expected"),
    [
        (lambda f: edit(f / "config.json", model_type="new"), {}, "model: .*'new', which the installed transformers"),
        (lambda f: (f / "tokenizer.json").unlink(), {}, "model: .*tokenizer.save_pretrained"),
        (lambda f: (f / "model.safetensors").unlink(), {}, "weights: .*no model.safetensors"),
        (lambda f: os.truncate(f / "model.safetensors", 9999), {}, "weights: .*cut short"),
        (shard, {}, "weights: .*lists b.safetensors, which is not there"),
        (str, {"OPTION_CHAT_TEMPLATE": "{% for %}"}, "model: OPTION_CHAT_TEMPLATE: .*Jinja"),
        (str, {"OPTION_MAX_MODEL_LEN": "257"}, "runner: .*more than the 256 positions"),
        (str, {"OPTION_MAX_MODEL_LEN": "256", "OPTION_KV_CACHE_MB": "0.1"}, "memory: .*room for 192 tokens"),
        (str, {"OPTION_RUNNER": "torch", "OPTION_QUANTIZE": "int8"}, "runner: .*needs the native runner"),
        (lambda f: edit(f / "config.json", hidden_act="relu"), {"OPTION_RUNNER": "native"}, "runner: .*relu. Use auto"),
        (str, {"OPTION_TASK": "fill-mask"}, "runner: .*no fill-mask model of type llama"),
    ],
)
def test_what_check_blocks_does_not_load(check, tiny, damage, environ, expected):
    damage(tiny)
    assert_says(check(tiny, **environ), f"blocker {expected}")
    with pytest.raises(StartupError):
        load_backend(context_for(tiny, **environ))


@pytest.mark.parametrize(
    ("model_type", "overrides", "runner"),
    [
        ("llama", {}, "native"),
        ("llama", {"hidden_act": "relu"}, "torch"),
        ("gpt2", {"head_dim": ..., "num_key_value_heads": ...}, "torch"),
        ("bloom", {"head_dim": ..., "num_key_value_heads": ...}, "fallback"),
    ],
)
def test_the_plan_is_what_the_engine_then_does(tmp_path, model_type, overrides, runner):
    plan = plan_backend(context_for(save(tmp_path, model_type, **overrides), OPTION_KV_CACHE_MB="0.1"))
    engine = plan.load().engine
    assert plan.runner == engine.runner.name == runner
    assert plan.memory.fitted_window == engine.limits.max_total_tokens
    assert plan.memory.weights == sum(each.nbytes for each in models.reference_model(tmp_path).parameters())


@pytest.mark.parametrize(
    ("free_gb", "environ", "expected"),
    [
        (70, {}, "ok memory: 8192 MB of weights and 32768 MB of KV cache for a window of 131072 tokens; 71680 MB"),
        (18, {}, "warning memory: .*about 24576 tokens, so the context window will be cut"),
        (18, {"OPTION_MAX_MODEL_LEN": "32768"}, "blocker memory: .*24576 tokens.* lower option.max_model_len"),
        (18, {"OPTION_KV_CACHE_MB": "11000"}, "blocker memory: .*more than the 10240 MB"),
        (6, {}, "blocker memory: .*need 8192 MB, and 6144 MB of memory are free.*option.quantize=int8"),
        (6, {"OPTION_QUANTIZE": "int8"}, "ok memory: 4096 MB of weights"),
        (6, {"OPTION_QUANTIZE": "int4"}, "ok memory: 2048 MB of weights"),
        (12, {"OPTION_RUNNER": "torch"}, "blocker memory: .*need 16384 MB"),
        (12, {"SERVING_MIN_WORKERS": "2"}, "ok memory: 8192 MB .*in each of 2 workers. They share the weights"),
        (24, {"SERVING_MIN_WORKERS": "2", "OPTION_RUNNER": "torch"}, "blocker memory: .*each of 2 workers.*minWorkers"),
    ],
)
def test_weights_and_cache_against_memory(check, large, monkeypatch, free_gb, environ, expected):
    monkeypatch.setattr(host, "available_memory", lambda: free_gb * GB)
    assert_says(check(large, **environ), expected)


def test_serve_refuses_what_cannot_fit_before_the_download(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(host, "available_memory", lambda: 100 * MB)
    with pytest.raises(StartupError, match="need 256 MB, and 100 MB of memory are free"):
        load_backend(context_for(models.SMOLLM))
    assert not list(tmp_path.rglob("*.safetensors"))


def test_models_that_fit_alone_may_not_fit_together(check, large, monkeypatch):
    monkeypatch.setattr(host, "available_memory", lambda: 12 * GB)
    assert_says(check(f"a={large}", f"b={large}"), "(?s)ok memory: .*blocker memory: .*4096 MB of memory are free")


@pytest.mark.parametrize(
    ("degree", "expected"),
    [
        ("1", "blocker memory: .*8192 MB, and 5529 MB of memory on GPU 0 .*raise option.tensor_parallel_degree"),
        ("2", "(?s)1 worker on devices 0.1.*ok runner: torch.*ok memory: 8192 MB of weights and 16384 MB of KV"),
        ("4", "blocker devices: .*would need 4 GPUs, and there are 2"),
    ],
)
def test_tensor_degree_against_gpus(check, large, monkeypatch, degree, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (6 * GB, 6 * GB))
    assert_says(check(large, gpus=("0", "1"), OPTION_TENSOR_PARALLEL_DEGREE=degree), expected)


@pytest.mark.parametrize(
    ("template", "expected"),
    [(None, "no chat template"), ("{{ raise_exception('needs a system turn') }}", "needs a system turn")],
)
def test_a_chat_template_that_is_missing_or_fails_is_a_warning(check, tiny, template, expected):
    edit(tiny / "tokenizer_config.json", chat_template=template)
    assert_says(check(tiny), f"warning chat: .*{expected}.*option.chat_template")


def test_a_script_without_model_fn_gets_a_pipeline(check):
    environ = {"OPTION_ENTRYPOINT": "sagemaker"}
    assert_says(check(models.SST2, **environ), "(?s)hooks: the defaults.*native, for text-classification.*255 MB")


def test_a_vendors_missing_library_is_a_blocker(check, tiny, monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)
    assert_says(check(tiny, OPTION_ENTRYPOINT="vllm"), "ok entrypoint: vllm\n.*\nblocker model: .*install")


@pytest.mark.parametrize(("free_gb", "level"), [(12, "ok"), (6, "warning")])
def test_for_a_vendor_memory_can_only_warn(check, large, monkeypatch, free_gb, level):
    monkeypatch.setattr(host, "available_memory", lambda: free_gb * GB)
    monkeypatch.setattr(
        "rollserve.handlers.openvino.entrypoint.plan_backend", lambda model, _: vendor_plan(model, print)
    )
    findings = check(large, OPTION_ENTRYPOINT="openvino")
    assert_says(findings, f"ok chat: .*\n{level} memory: The weights are 8192 MB as stored")


def test_a_model_that_the_hub_keeps_from_us_is_a_blocker(check, monkeypatch):
    with web_server() as hub:
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(huggingface_hub, "model_info", huggingface_hub.HfApi(hub.url).model_info)
        hub.pages["/api/models/org/gated"] = 403, {"X-Error-Code": "GatedRepo"}, b""
        assert_says(check("org/gated"), "blocker access: org/gated is a gated model.*HF_TOKEN")


@pytest.mark.usefixtures("aws")
def test_of_weights_on_s3_only_the_header_is_read(check, tiny, tmp_path):
    bucket = boto3.Session().resource("s3").create_bucket(Bucket="checked")
    try:
        for path in tiny.iterdir():
            bucket.upload_file(str(path), f"tiny/{path.name}")
        folder = write(tmp_path / "model", {"serving.properties": "option.model_id=s3://checked/tiny"})
        for location in ("s3://checked/tiny", folder):
            assert_says(check(location), "(?s)s3://checked/tiny can be read.*ok runner: native.*ok memory")
        assert_says(check("s3://checked/other"), "blocker access: There are no files under")
        outlined = outline.outline_folder("s3://checked/tiny", tmp_path / "outline", str) / "model.safetensors"
    finally:
        bucket.objects.delete()
    real = (tiny / "model.safetensors").read_bytes()
    end = 8 + struct.unpack_from("<Q", real)[0]
    assert outlined.read_bytes() == real[:end] + bytes(len(real) - end)


def test_only_a_small_archive_is_opened(check, tiny, tmp_path):
    assert_says(check(shutil.make_archive(tmp_path / "small", "zip", tiny)), "ok runner: native")
    with web_server() as site:
        site.pages["/large.tar.gz"] = 200, {"Content-Length": 65 * MB}, tar_gz({})
        findings = check(f"{site.url}/large.tar.gz?signature=hunter2")
        assert_says(findings, "unchecked access: .*Unpack it, and check the folder")
        assert "hunter2" not in findings
        assert_says(check(f"{site.url}/absent.tar.gz"), "blocker access: .*404")
