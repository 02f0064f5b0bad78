"""Precedence, variables, and which models load."""

import pytest

from rollserve.config.deployment import Flags, load_deployment
from rollserve.config.kinds import Address
from rollserve.errors import StartupError


def tree(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    root.mkdir(exist_ok=True)
    return root


def model_settings(environ, folder="org/name", **options):
    return load_deployment(Flags(model=str(folder)), environ, **options).models[0].settings


def server_settings(environ, **flags):
    return load_deployment(Flags(model="org/name", **flags), environ).server


def models_of(environ, **flags):
    return [(m.label, m.folder, m.settings.model_id) for m in load_deployment(Flags(**flags), environ).models]


def test_model_precedence(tmp_path):
    tree(tmp_path, {"serving.properties": "option.predict_timeout=2"})
    environ = {"SAGEMAKER_MODEL_SERVER_TIMEOUT_SECONDS": "1", "OPTION_PREDICT_TIMEOUT": "3", "PREDICT_TIMEOUT": "4"}
    seen = [model_settings(environ, tmp_path).predict_timeout_s]
    del environ["SAGEMAKER_MODEL_SERVER_TIMEOUT_SECONDS"]
    settings = model_settings(environ, tmp_path)
    seen += [settings.predict_timeout_s, model_settings(environ).predict_timeout_s]
    seen += [model_settings(environ | {"OPTION_PREDICT_TIMEOUT": ""}).predict_timeout_s]
    assert [*seen, model_settings({}).predict_timeout_s] == [1, 2, 3, 4, 240]
    assert settings.given["predict_timeout_s"].source == f"{tmp_path}/serving.properties:1"
    assert settings.notes[0] == (
        "OPTION_PREDICT_TIMEOUT: option.predict_timeout=3 is overridden by option.predict_timeout=2 "
        f"from {tmp_path}/serving.properties:1"
    )


def test_server_precedence(tmp_path):
    tree(tmp_path, {"conf/config.properties": "model_store=file\nmax_request_size=10\njob_queue_size=7"})
    home = {"MODEL_SERVER_HOME": str(tmp_path)}
    assert server_settings(home).model_store == "file"
    assert server_settings({}, config_file=f"{tmp_path}/conf/config.properties").model_store == "file"
    assert server_settings(home, model_store="flag").model_store == "flag"
    assert server_settings(home | {"SERVING_MODEL_STORE": "variable"}, model_store="flag").model_store == "variable"
    sizes = {"SERVING_MAX_REQUEST_SIZE": "20", "SAGEMAKER_MAX_PAYLOAD_IN_MB": "6"}
    assert server_settings(home | sizes).max_request_size == 6 << 20
    assert model_settings(home).job_queue_size == 7
    assert model_settings(home, tree(tmp_path / "m", {"serving.properties": "job_queue_size=8"})).job_queue_size == 8


@pytest.mark.parametrize(
    ("environ", "flags", "expected"),
    [
        ({}, {}, Address("127.0.0.1", 8080)),
        (
            {"SERVING_INFERENCE_ADDRESS": "http://0.0.0.0:81", "SAGEMAKER_BIND_TO_PORT": "82"},
            {},
            Address("0.0.0.0", 82),
        ),
        ({"SAGEMAKER_BIND_TO_PORT": "82"}, {"host": "::1", "port": "83"}, Address("::1", 83)),
        ({"SERVING_INFERENCE_ADDRESS": "unix:/run/a.sock"}, {}, Address(path="/run/a.sock")),
    ],
)
def test_address(environ, flags, expected):
    assert server_settings(environ, **flags).inference_address == expected


@pytest.mark.parametrize(
    ("name", "value", "field", "expected"),
    [
        ("OPTION_MAX_ROLLING_BATCH_SIZE", " 8 ", "max_sequences", 8),
        ("OPTION_pythonExecutable", "/opt/py", "python_executable", "/opt/py"),
        ("OPTION_ENGINE", "MPI", "engine", "Python"),
        ("OPTION_ROLLING_BATCH", "lmi-dist", "rolling_batch", "auto"),
        ("OPTION_ENTRYPOINT", "djl_python.huggingface", "entrypoint", "huggingface"),
        ("OPTION_ENTRYPOINT", "djl_python.deepspeed", "entrypoint", "huggingface"),
        ("OPTION_ENTRYPOINT", "djl_python.tensorrt_llm", "entrypoint", "trtllm"),
        ("DJL_ENTRY_POINT", "djl_python.transformers-neuronx", "entrypoint", "neuronx"),
        ("OPTION_ENV", "A=1,2, B=x=y", "env", {"A": "1,2", "B": "x=y"}),
        ("ARGS_JOB_QUEUE_SIZE", "4", "job_queue_size", 4),
        ("SERVING_MIN_WORKERS", "2", "min_workers", 2),
        ("SAGEMAKER_NUM_MODEL_WORKERS", "3", "min_workers", 3),
        ("SAGEMAKER_STARTUP_TIMEOUT", "60", "loading_timeout_s", 60),
        ("TENSOR_PARALLEL_DEGREE", "max", "tensor_parallel_degree", 0),
        ("SM_NUM_GPUS", "4", "tensor_parallel_degree", 4),
        ("HF_MODEL_TRUST_REMOTE_CODE", "TRUE", "trust_remote_code", True),
        ("HF_MODEL_QUANTIZE", "int8", "quantize", "int8"),
        ("MAX_CONCURRENT_REQUESTS", "64", "job_queue_size", 64),
        ("MAX_BATCH_SIZE", "5", "max_sequences", 5),
        ("MAX_BATCH_PREFILL_TOKENS", "512", "max_prefill_tokens", 512),
        ("CUDA_MEMORY_FRACTION", "0.5", "gpu_memory_utilization", 0.5),
    ],
)
def test_variables(name, value, field, expected):
    settings = model_settings({name: value})
    assert (getattr(settings, field), settings.given[field].source, settings.notes) == (expected, name, ())


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("OPTION_MAX_ROLLING_BATCH_SIZE", "many"),
        ("SERVING_JOB_QUEUE_SIZE", "-1"),
        ("SAGEMAKER_BIND_TO_PORT", "70000"),
        ("SERVING_INFERENCE_ADDRESS", "ftp://0.0.0.0:8443"),
    ],
)
def test_a_bad_variable_is_named(name, value):
    with pytest.raises(StartupError, match=f"^{name}: .*={value}: expected "):
        model_settings({name: value})


def test_kubernetes_service_links_are_ignored():
    links = {
        "SERVING_PORT": "tcp://127.0.0.1:8080",
        "SERVING_PORT_8080_TCP": "tcp://127.0.0.1:8080",
        "SERVING_PORT_8080_TCP_ADDR": "127.0.0.1",
        "SERVING_SERVICE_HOST": "127.0.0.1",
        "SERVING_SERVICE_PORT_HTTP": "8080",
        "SERVING_GPU_PORT": "tcp://127.0.0.1:80",
    }
    assert server_settings(links) == server_settings({})


def test_device_prefixes(tmp_path):
    tree(tmp_path, {"serving.properties": "gpu.minWorkers=2\nminWorkers=3"})
    assert model_settings({}, tmp_path, has_gpus=True).min_workers == 2
    assert model_settings({}, tmp_path).min_workers == 3


def test_load_specs(tmp_path):
    a, b = tree(tmp_path / "my-model", {}), tree(tmp_path / "b c", {})
    specs = f"{a}, test::Python={a} [n:v1:MPI:0;1]={b.as_uri()},:2={a},org/m-1 h=djl://ai.djl.huggingface.pytorch/org/x"
    assert models_of({"SERVING_LOAD_MODELS": specs}) == [
        ("my_model", str(a), None),
        ("test", str(a), None),
        ("n:v1", str(b), None),
        ("my_model:2", str(a), None),
        ("org_m_1", None, "org/m-1"),
        ("h", None, "org/x"),
    ]
    assert load_deployment(Flags(models=[f"n:::0;1={a}"]), {}).models[0].settings.devices == ("0", "1")
    assert models_of({"SERVING_LOAD_MODELS": "none", "HF_MODEL_ID": "org/name"}) == []


@pytest.mark.parametrize(
    ("specs", "message"),
    [
        ("a=/no/such/folder", "there is no folder or archive /no/such/folder"),
        ("a:b:c:d:e=org/x", r"expected \[name\[:version"),
        ("a=", r"expected \[name\[:version"),
        ("a<b=org/x", "letters, digits"),
        ("a::TensorFlow=org/x", "engine=TensorFlow: expected one of Python"),
        ("a:::first=org/x", "load_on_devices=first: expected"),
        ("a=org/x,a=org/y", "Two models are both named a"),
    ],
)
def test_bad_load_specs(specs, message):
    with pytest.raises(StartupError, match=message):
        models_of({"SERVING_LOAD_MODELS": specs})


@pytest.mark.parametrize(
    ("files", "environ", "expected"),
    [
        ({"config.json": "", "sub/config.json": ""}, {}, [("model", ".", None)]),
        (
            {"a/config.json": "", "b-1/inner/serving.properties": "", ".hidden": "", "README": "", "logs/x": ""},
            {},
            [("a", "a", None), ("b_1", "b-1/inner", None)],
        ),
        # None of these may end up as no model, or as two.
        ({}, {"OPTION_MODEL_ID": "org/x"}, [("org_x", None, "org/x")]),
        ({}, {"HF_MODEL_ID": "org/x"}, [("org_x", None, "org/x")]),
        ({"serving.properties": ""}, {"HF_MODEL_ID": "org/x"}, [("model", ".", "org/x")]),
        ({"serving.properties": ""}, {"OPTION_MODEL_ID": "org/x"}, [("model", ".", "org/x")]),
        ({"serving.properties": "option.model_id=org/y"}, {"HF_MODEL_ID": "org/x"}, [("model", ".", "org/y")]),
        ({"config.json": ""}, {"HF_MODEL_ID": "{store}"}, [("model", ".", "{store}")]),
        ({"code/inference.py": "", "weights/config.json": ""}, {}, [("model", ".", None)]),
        ({}, {"SERVING_LOAD_MODELS": "test::Python={store}", "HF_MODEL_ID": "org/x"}, [("test", ".", "org/x")]),
        (
            {"a/config.json": "", "b/config.json": ""},
            {"HF_MODEL_ID": "org/x"},
            [("a", "a", None), ("b", "b", None), ("org_x", None, "org/x")],
        ),
    ],
)
def test_model_store(tmp_path, files, environ, expected):
    store = tree(tmp_path / "model", files)
    environ = {name: value.format(store=store) for name, value in environ.items()}
    assert models_of(environ, model_store=str(store)) == [
        (name, folder and str(store / folder), model_id and model_id.format(store=store))
        for name, folder, model_id in expected
    ]


def test_hf_variables_go_only_with_hf_model_id(tmp_path):
    tree(tmp_path, {"config.json": ""})
    environ = {"SERVING_LOAD_MODELS": f"a={tmp_path}", "HF_MODEL_ID": "org/x", "HF_REVISION": "v2"}
    assert [model.settings.revision for model in load_deployment(Flags(), environ).models] == [None, "v2"]


def test_no_model_at_all_is_an_error(tmp_path):
    with pytest.raises(StartupError, match=r"no model to serve\. The model store .* is empty or missing"):
        models_of({}, model_store=str(tmp_path))
