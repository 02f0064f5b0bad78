"""scikit-learn and XGBoost models, with and without a model.py."""

import io
import pickle
import re
import sys

import cloudpickle
import joblib
import numpy as np
import pytest
import skops.io
import xgboost
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from djl_python import test_model
from rollserve.errors import StartupError
from tests.support.deploy import write
from tests.support.hosted import Hosted, restoring

SKLEARN = {"OPTION_ENTRY_POINT": "djl_python.sklearn_handler"}
XGBOOST = {"OPTION_ENTRY_POINT": "djl_python.xgboost_handler"}
TRUST = {"OPTION_TRUST_INSECURE_MODEL_FILES": "true"}
CSV = {"Content-Type": "text/csv", "Accept": "text/csv"}
ROWS = np.array([[0.0, 1], [1, 0], [2, 2], [3, 1]])
TARGETS = ROWS @ [1, 10]
LINEAR = LinearRegression().fit(ROWS, TARGETS)
MATRIX = xgboost.DMatrix(ROWS, TARGETS, feature_names=["age", "height"])
BOOSTER = xgboost.train({"nthread": 1}, MATRIX, 3)
SKOPS = {"model.skops": skops.io.dumps(LINEAR)}
BOOSTED = {"model.json": bytes(BOOSTER.save_raw("json"))}


def dumped(dump, value):
    dump(value, file := io.BytesIO())
    return file.getvalue()


@pytest.fixture
def host(tmp_path):
    with restoring(tmp_path):
        yield lambda files, **environ: Hosted(write(tmp_path, files), **environ)


FORMATS = [
    (SKLEARN, "skops", "a.skops", SKOPS["model.skops"], True),
    (SKLEARN, "joblib", "a.jl", dumped(joblib.dump, LINEAR), False),
    (SKLEARN, "pickle", "a.pkl", pickle.dumps(LINEAR), False),
    (SKLEARN, "cloudpickle", "a.cloudpkl", cloudpickle.dumps(LINEAR), False),
    (XGBOOST, "json", "a.json", BOOSTED["model.json"], True),
    (XGBOOST, "ubj", "a.ubj", bytes(BOOSTER.save_raw("ubj")), True),
    (XGBOOST, "pickle", "a.pickle", pickle.dumps(BOOSTER), False),
    (XGBOOST, "xgb", "a.bst", bytes(BOOSTER.save_raw("ubj")), False),
]


@pytest.mark.filterwarnings("ignore:.*Unknown file format")
@pytest.mark.parametrize(("handler", "kind", "name", "content", "is_secure"), FORMATS)
def test_each_format_serves_and_an_insecure_one_only_with_trust(host, handler, kind, name, content, is_secure):
    environ = handler | {"OPTION_MODEL_FORMAT": kind}
    if not is_secure:
        with pytest.raises(StartupError, match=r"set option\.trust_insecure_model_files=true"):
            host({name: content}, **environ)
        environ |= TRUST
    expected = LINEAR.predict(ROWS) if handler is SKLEARN else BOOSTER.predict(MATRIX)
    hosted = host({name: content}, **environ)
    assert hosted.post({"inputs": ROWS.tolist()}).json == {"predictions": expected.tolist()}
    assert len(hosted.post(hosted.service.ready.example).json["predictions"]) == 1


class Marker:
    def __reduce__(self):
        return open, ("unpickled", "w")


@pytest.mark.parametrize(
    ("environ", "message"),
    [
        ({}, "no skops file .* Set option.model_format=pickle"),
        ({"OPTION_MODEL_FORMAT": "pickle", "TRUST_INSECURE_MODEL_FILES": "true"}, "can run any code"),
        (XGBOOST | {"MODEL_FORMAT": "pickle"}, "can run any code"),
        ({"OPTION_MODEL_FORMAT": "onnx"}, "onnx is not one of skops, joblib, pickle, cloudpickle"),
        ({"OPTION_TRUST_INSECURE_MODEL_FILES": "maybe"}, "expected"),
    ],
)
def test_nothing_else_lets_a_pickle_load(host, tmp_path, environ, message):
    with pytest.raises(StartupError, match=message):
        host({"model.pkl": pickle.dumps(Marker())}, **environ)
    assert not (tmp_path / "unpickled").exists()


def test_xgboost_also_reads_its_variables_without_a_prefix(host):
    model = host({"m.pkl": pickle.dumps(BOOSTER)}, **XGBOOST, MODEL_FORMAT="pickle", TRUST_INSECURE_MODEL_FILES="true")
    assert model.post([1, 0]).json == {"predictions": BOOSTER.predict(MATRIX)[1:2].tolist()}


def test_a_skops_file_loads_only_the_types_that_are_trusted(host):
    files = {"model.skops": skops.io.dumps(make_pipeline(FunctionTransformer(np.asarray), LINEAR))}
    with pytest.raises(StartupError, match=r"does not trust: numpy\.asarray\. .* option\.skops_trusted_types"):
        host(files, OPTION_SKOPS_TRUSTED_TYPES="other")
    model = host(files, OPTION_SKOPS_TRUSTED_TYPES="other, numpy.asarray")
    assert model.post([[1, 2]]).json["predictions"] == pytest.approx([21])


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (BOOSTED | {"other.json": "{}"}, r"several json files \(model.json, other.json\)"),
        ({"model.json": "{}"}, "model.json cannot be loaded as json by xgboost"),
    ],
)
def test_a_folder_that_cannot_serve(host, files, message):
    with pytest.raises(StartupError, match=message):
        host(files, **XGBOOST)


def test_a_missing_library_names_the_extra(host, monkeypatch):
    monkeypatch.setitem(sys.modules, "xgboost", None)
    with pytest.raises(StartupError, match=re.escape("`rollserve[scripts]`, or add the line `xgboost`")):
        host(BOOSTED, **XGBOOST)


def test_bodies_and_replies(host):
    model, scores = host(BOOSTED, **XGBOOST), BOOSTER.predict(MATRIX)
    table = model.post("0,1\n\n1,0\n", CSV)
    assert (table.body.decode(), table.headers) == (f"{scores[0]!s}\n{scores[1]!s}", {"Content-Type": "text/csv"})
    array = dumped(lambda value, file: np.save(file, value), ROWS)
    assert model.post(array, {"Content-Type": "application/x-npy"}).json == {"predictions": scores.tolist()}
    assert model.post([["0", "1"]]).json == {"predictions": scores[:1].tolist()}
    for label in ("application/json", "application/jsonlines"):
        lines = model.post('{"inputs": [0, 1]}\n[[1, 0]]\n', {"Content-Type": label}).lines
        assert lines == [{"predictions": [score]} for score in scores[:2].tolist()]
    refusals = [
        ("a,b\n1,2", CSV, "Line 1 of the CSV"),
        ([[1]], {}, "has 1 features, and the model takes 2"),
        ([[1, "N/A"]], {}, "A feature is no number"),
        ([[1, 2], [3]], {}, "rows differ in length"),
        ({"rows": [1, 2]}, {}, "has no inputs"),
        ([1, 2], {"Accept": "text/xml"}, "Accept 'text/xml' is not supported"),
        ("<a/>", {"Content-Type": "application/xml"}, "'application/xml' is not supported"),
    ]
    for body, headers, message in refusals:
        reply = model.post(body, headers)
        assert (reply.status, message in reply.json["error"]) == (424, True), reply


def test_the_default_reply_type(host):
    model = host(SKOPS, SAGEMAKER_DEFAULT_INVOCATIONS_ACCEPT="text/csv")
    assert float(model.post([1, 2], {"Accept": "*/*"}).body) == pytest.approx(21)
    assert "predictions" in model.post([1, 2], {"Accept": "application/json"}).json


HOOKS = """
import json
import numpy as np

def input_fn(request_body, request_content_type):
    assert request_content_type == "application/json"
    return np.array(json.loads(request_body.decode())["features"])

def output_fn(prediction, accept):
    return f"{accept} {prediction[0]:.0f}"
"""
DECORATED = """
from djl_python.input_parser import input_formatter

@input_formatter
def read(inputs, **kwargs):
    return np.array(inputs.get_as_json()["row"])
"""


def test_hooks_replace_single_steps(host):
    reply = host(SKOPS | {"model.py": HOOKS}, **SKLEARN).post({"features": [1, 2]}, {"Accept": "text/x-mine"})
    assert (reply.body, reply.headers) == (b"text/x-mine 21", {"Content-Type": "text/x-mine"})


def test_decorated_functions_come_before_hooks(host, caplog):
    reply = host(SKOPS | {"model.py": HOOKS + DECORATED}).post({"row": [1, 2]})
    assert reply.json["predictions"] == pytest.approx([21])
    assert "these are not called: input_fn, output_fn" in caplog.text


def test_a_model_fn_loads_the_model_itself(host):
    source = "import joblib\ndef model_fn(model_dir): return joblib.load(f'{model_dir}/own')"
    model = host({"model.py": source, "own": dumped(joblib.dump, BOOSTER)}, **XGBOOST)
    assert model.post(ROWS.tolist()).json == {"predictions": BOOSTER.predict(MATRIX).tolist()}


def test_a_tabular_model_can_be_tried_without_a_server(host, tmp_path):
    folder = write(tmp_path, SKOPS | {"model.py": HOOKS})
    handler = test_model.TestHandler("djl_python.sklearn_handler", str(folder))
    output = handler.inference(test_model.create_json_request({"features": [1, 2]}))
    assert test_model.extract_output_as_string(output) == "application/json 21"
