"""What cannot work is refused at start-up, once, with its cause and its remedy."""

import json
import os
import socket

import pytest
import transformers

from tests.support import models
from tests.support.server import scripted_model


@pytest.fixture
def tiny(tmp_path):
    return models.save_tiny_chat(tmp_path / "tiny")


def test_an_unknown_model_type(start, tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gemma99", "architectures": ["XForCausalLM"]}))
    env = {
        "OPTION_MODEL_ID": tmp_path,
        "SERVING_LOAD_MODELS": f"test::Python={tmp_path}/empty",
        "SERVING_MIN_WORKERS": 2,
    }
    server = start(env=env, wait=False)
    message = server.failure()
    assert f"'gemma99', which the installed transformers {transformers.__version__} does not know" in message
    assert "pip install --upgrade transformers" in message
    assert server.log.count("importing the entrypoint") == 1
    assert "KeyError" not in server.log


def test_a_bad_value(start, tmp_path):
    message = start(scripted_model(tmp_path, "batch_size=2,"), wait=False).failure()
    assert message.startswith(f"{tmp_path}/serving.properties:3: batch_size=2,: expected an integer")


def test_the_log_shows_settings_and_threads_follow_the_cpus(start, tmp_path):
    folder = scripted_model(tmp_path, "option.env=GREETING=hello", "option.dtype=fp16")
    env = {"SERVING_PORT": "tcp://127.0.0.1:8080", "OPTION_DTYPE": "bf16", "SERVING_API_KEY": "s3cret"}
    server = start(folder, env=env, prefix=["taskset", "-c", str(min(os.sched_getaffinity(0)))])
    assert "threads: 1 greeting: hello" in server.log
    assert f"option.dtype=fp16  ({folder}/serving.properties:4)" in server.log
    assert "OPTION_DTYPE: option.dtype=bf16 is overridden by" in server.log
    assert "api_key=<hidden>  (SERVING_API_KEY)" in server.log
    assert "s3cret" not in server.log
    assert "SERVING_PORT" not in server.log

    assert (server.get("/ping").status, server.invoke("a").status) == (200, 401)
    assert server.post("/invocations", {"inputs": "a"}, {"Authorization": "Bearer s3cret"}).status == 200


def test_a_read_only_folder_is_served_and_left_alone(start, tiny):
    (tiny / "serving.properties").write_text("option.quantize=int8\noption.chat_template=chat.jinja\noption.dtpye=fp16")
    (tiny / "chat.jinja").write_text("{% for message in messages %}{{ message.content }}{% endfor %}")

    def snapshot():  # root may write whatever the permissions say, so look as well
        return {path: path.stat().st_mtime_ns for path in (tiny, *tiny.rglob("*"))}

    for path in snapshot():
        path.chmod(0o555)
    before = snapshot()
    server = start(tiny)
    assert "native runner (int8 weights" in server.log
    assert server.log.count("did you mean option.dtype?") == 1
    chat = server.invoke([[{"role": "user", "content": "Hi there"}]]).json
    assert chat[0]["generation"]["content"] == server.text("Hi there") != ""
    assert snapshot() == before


def test_a_port_in_use(start, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        message = start(scripted_model(tmp_path), port=taken.getsockname()[1], wait=False).failure()
    assert "address already in use" in message.lower()
    assert "--port" in message


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("option.model_loading_timeout=3", "stuck for 3 s (option.model_loading_timeout)"),
        ("option.pythonExecutable=/no/python", "option.pythonExecutable=/no/python: cannot run /no/python"),
        ("option.pythonExecutable=/bin/false", "exited with code 1 while starting"),
        ("option.entryPoint=missing.py", "option.entryPoint=missing.py: there is no file"),
    ],
)
def test_a_worker_that_cannot_start(start, tmp_path, line, message):
    (tmp_path / "block-loading").touch()
    assert message in start(scripted_model(tmp_path, line), wait=False).failure()


def test_a_named_script_that_is_missing_is_not_replaced_by_the_default(start, tiny):
    message = start(tiny, env={"SAGEMAKER_PROGRAM": "infer.py"}, wait=False).failure()
    assert "SAGEMAKER_PROGRAM=infer.py: the model's folder has no such file" in message


def test_a_chat_template_that_fails_is_a_warning_from_the_start(start, tiny):
    server = start(tiny, env={"OPTION_CHAT_TEMPLATE": "{{ raise_exception('needs a system turn') }}"})
    (warning,) = server.get("/status").json["models"][0]["warnings"]
    assert "needs a system turn. Correct it, or set option.chat_template" in warning
    assert warning in server.log
