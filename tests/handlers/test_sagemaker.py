"""code/inference.py in real workers."""

import functools
import io
import os
import signal
import types
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from rollserve.errors import StartupError
from rollserve.handlers.sagemaker.hooks import find_hooks
from tests.support import models
from tests.support.server import eventually

ATTRIBUTES = "X-Amzn-SageMaker-Custom-Attributes"


def script(source, *properties):
    return {"code/inference.py": source, "serving.properties": "\n".join(properties)}


def passing_on(function):
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))


def supplying_more(function):
    return functools.wraps(function)(lambda model_dir: function(model_dir, "own"))


class Loader:
    def load(self, model_dir, context):
        return model_dir, context


@pytest.mark.parametrize(
    ("model_fn", "expected"),
    [
        (lambda model_dir: (model_dir,), ("dir",)),
        (lambda model_dir, context: (model_dir, context), ("dir", "context")),
        (lambda model_dir, ctx=None: (model_dir, ctx), ("dir", "context")),
        (lambda model_dir, *, context: (model_dir, context), ("dir", "context")),
        (lambda model_dir, size=3, context=None: (size, context), (3, "context")),
        (lambda model_dir, device="cpu": (model_dir, device), ("dir", "cpu")),
        (lambda *args, **kwargs: (*args, *kwargs), ("dir",)),
        (lambda model_dir, *args: (model_dir, *args), ("dir",)),
        (passing_on(lambda model_dir: (model_dir,)), ("dir",)),
        (passing_on(lambda model_dir, context: (model_dir, context)), ("dir", "context")),
        (supplying_more(lambda model_dir, more: (model_dir, more)), ("dir", "own")),
        (functools.lru_cache(lambda model_dir: (model_dir,)), ("dir",)),
        (functools.partial(lambda name, model_dir: (name, model_dir), "n"), ("n", "dir")),
        (functools.partial(lambda model_dir, size: (model_dir, size), size=3), ("dir", 3)),
        (Loader().load, ("dir", "context")),
    ],
)
def test_a_hook_is_called_by_its_own_signature(model_fn, expected):
    assert find_hooks(types.SimpleNamespace(model_fn=model_fn))["model_fn"]("context", "dir") == expected


@pytest.mark.parametrize("model_fn", [lambda: None, lambda a, b, c: None, lambda a, *, needed: None])
def test_a_signature_that_cannot_work_shows_the_accepted_forms(model_fn):
    with pytest.raises(StartupError, match=r"Write it as model_fn\(model_dir\) or model_fn\(model_dir, context\)"):
        find_hooks(types.SimpleNamespace(model_fn=model_fn, __file__="inference.py"))


@pytest.mark.parametrize("context", ["", ", context"])
def test_hooks_work_in_every_worker_and_after_a_restart(deploy, context):
    source = f"""
        import os, time
        from helper import MARK

        def model_fn(model_dir{context}): return os.path.basename(model_dir)
        def input_fn(data, content_type{context}): return [type(data).__name__, content_type]
        def predict_fn(data, model{context}): return [*data, model, MARK]
        def output_fn(prediction, accept{context}): return time.sleep(0.1) or [os.getpid(), *prediction, accept]
    """
    model = deploy(script(source, "minWorkers=2") | {"code/helper.py": "MARK = '!'"})
    assert "model_fn, input_fn, predict_fn, output_fn from" in model.log
    pids = set()
    for count in (2, 3):
        eventually(lambda count=count: model.log.count("loaded in") == count)
        for pid, *rest in (reply.json for reply in model.together([{}] * 4)):
            assert rest == ["str", "application/json", model.name, "!", "application/json"]
            pids.add(pid)
        assert len(pids) == count
        os.kill(pid, signal.SIGKILL)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (
            "def model_fn(model_dir): open('absent.bin')",
            "FileNotFoundError: [Errno 2] No such file or directory: 'absent.bin'",
        ),
        (
            "def modelfn(folder): pass",
            "none of the hooks model_fn, input_fn, predict_fn, output_fn, transform_fn. It defines modelfn",
        ),
        ("transform_fn = predict_fn = lambda *args: 0", "both transform_fn and predict_fn"),
    ],
)
def test_loading_fails_with_the_real_cause(deploy, source, message):
    assert message in deploy(script(source), fails=True)


def test_transform_fn_and_the_context(deploy):
    source = f"""
        def model_fn(model_dir, context):
            return context.system_properties["gpu_id"]

        def transform_fn(model, data, content_type, accept, context):
            context.set_response_header(0, "{ATTRIBUTES}", context.get_request_header(0, "{ATTRIBUTES}") + ";b=2")
            context.set_response_status(201)
            context.metrics.add_time("Predict", 1)
            return data[1:] * int(data[:1])
    """
    model = deploy(script(source))
    reply = model.post(b"2\xff", {ATTRIBUTES: "a=1", "Content-Type": "x/y", "Accept": "z/w"})
    assert (reply.status, reply.body, reply.headers[ATTRIBUTES]) == (201, b"\xff\xff", "a=1;b=2")
    assert reply.headers["Content-Type"] == "z/w"
    failed = model.post(b"x", {ATTRIBUTES: "a=1"})
    assert (failed.status, failed.headers[ATTRIBUTES]) == (400, None)
    assert "invalid literal" in failed.json["message"]


def test_the_default_hooks_content_types(deploy):
    source = """
        from sagemaker_huggingface_inference_toolkit import decoder_encoder

        def model_fn(model_dir):
            assert decoder_encoder.decode("[1]", "application/json") == [1]
            return lambda inputs, times=1: inputs if times == 1 else inputs * times
    """
    model = deploy(script(source))
    assert model.post({"inputs": "é", "parameters": {"times": 2}}, {"Accept": "*/*"}).body == '"éé"'.encode()
    table = "question,context\nq,c\n"
    assert model.post(table, {"Content-Type": "text/csv", "Accept": "text/csv"}).body.decode() == table
    lines = model.post('{"inputs": 1}\n{"inputs": [2]}\n"3"', {"Content-Type": "application/jsonlines"})
    assert lines.body == b'1\n[2]\n"3"\n'
    np.save(array := io.BytesIO(), np.eye(2))
    npy = {"Content-Type": "application/x-npy"}
    assert model.post(array.getvalue(), npy).json == [[1, 0], [0, 1]]
    assert model.post(array.getvalue(), npy | {"Accept": "application/x-npy"}).body == array.getvalue()
    Image.new("L", (3, 2)).save(picture := io.BytesIO(), "JPEG")
    png = model.post(picture.getvalue(), {"Content-Type": "image/x-image", "Accept": "image/png"}).body
    assert (Image.open(io.BytesIO(png)).mode, png[1:4]) == ("RGB", b"PNG")
    assert model.post("<a/>", {"Content-Type": "application/xml"}).status == 415


def test_the_default_model_keeps_the_toolkits_shapes(deploy):
    files = {"serving.properties": f"option.entryPoint=sagemaker\noption.model_id={models.download(models.SQUAD)}"}
    reply = deploy(files).post({"inputs": {"question": "Where do I live?", "context": "I am Ana and I live in Porto."}})
    assert reply.json["answer"] == "Porto"


def test_a_script_may_ask_for_a_pipeline_that_transformers_dropped(deploy):
    source = """
        from transformers import pipeline

        def model_fn(model_dir):
            return pipeline("translation_en_to_de", model=model_dir)
    """
    model = deploy(script(source, f"option.model_id={models.FLAN_T5}"))
    assert model.post({"inputs": "The house is big."}).json == [{"translation_text": "Das Haus ist groß."}]


def test_the_example(deploy):
    reply = deploy(Path(__file__).parents[2] / "examples/sagemaker_script").post({"inputs": "I love it"})
    assert (reply.json, reply.headers[ATTRIBUTES]) == ({"is_positive": True}, "label=POSITIVE")
