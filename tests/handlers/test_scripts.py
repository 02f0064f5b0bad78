"""What scripts found in their old containers, and what they are told when something is missing."""

import io
import textwrap

import numpy as np
import pytest
import scipy.sparse
import transformers
from PIL import Image

from rollserve.check import deployment
from rollserve.config.deployment import Flags
from rollserve.errors import InvalidRequestError, StartupError
from rollserve.handlers.sagemaker import toolkits
from rollserve.handlers.user_code import remedies, transformers4
from rollserve.host import Host
from tests.support import models
from tests.support.deploy import djl, handle, write
from tests.support.hosted import Hosted, restoring
from tests.support.loading import probe_here

TOOLKIT = {"SERVING_COMPAT": "hf-toolkit"}


def script(source):
    return {"code/inference.py": "def model_fn(model_dir): return lambda inputs: inputs\n" + textwrap.dedent(source)}


@pytest.fixture
def host(tmp_path):
    with restoring(tmp_path):
        yield lambda files, **environ: Hosted(write(tmp_path, files), **environ)


@pytest.fixture
def offered(host):
    toolkits.offer()


# The toolkits' modules


@pytest.mark.parametrize("kind", ["script", "handler"])
def test_any_user_code_can_import_the_toolkits(host, kind):
    imports = "from sagemaker_inference import content_types, decoder, encoder\n"
    doubled = "encoder.encode(decoder.decode({}, content_types.CSV) * 2, content_types.JSON)"
    files = script(f"{imports}def transform_fn(model, data, content_type, accept): return {doubled.format('data')}")
    if kind == "handler":
        files = handle(f"{imports}return Output().add({doubled.format('inputs.get_as_string()')})")
    assert host(files).post("1,2\n3,4", {"Content-Type": "text/csv"}).body == b"[[2, 4], [6, 8]]"


@pytest.mark.usefixtures("offered")
def test_arrays_are_read_and_written():
    from sagemaker_inference import content_types, decoder, encoder, errors
    from sagemaker_inference.default_inference_handler import DefaultInferenceHandler

    array = np.array([[1.5, 2], [3, 4]])
    for content_type in (content_types.JSON, content_types.CSV, content_types.NPY):
        np.testing.assert_array_equal(decoder.decode(encoder.encode(array, content_type), content_type), array)
    assert DefaultInferenceHandler().default_output_fn(array, "a/b, text/csv") == ("1.5,2.0\n3.0,4.0\n", "text/csv")
    scipy.sparse.save_npz(file := io.BytesIO(), scipy.sparse.csr_matrix(array))
    np.testing.assert_array_equal(decoder.decode(file.getvalue(), content_types.NPZ).toarray(), array)
    with pytest.raises(InvalidRequestError, match="never unpickled"):
        decoder.decode(encoder.encode([{"a": 1}], content_types.NPY), content_types.NPY)
    for convert in (decoder.decode, encoder.encode):
        with pytest.raises(errors.UnsupportedFormatError, match="Content type a/b is not supported"):
            convert(b"", "a/b")


@pytest.mark.usefixtures("offered")
def test_the_hugging_face_toolkits_codecs():
    from sagemaker_huggingface_inference_toolkit import content_types, decoder_encoder
    from sagemaker_inference.errors import UnsupportedFormatError

    assert (content_types.PNG, content_types.FLAC, content_types.WAV) == ("image/png", "audio/x-flac", "audio/wave")
    for content_type in content_types.VISION_TYPES:
        encoded = decoder_encoder.encode(Image.new("RGB", (3, 2)), accept_type=content_type)
        assert decoder_encoder.decode(encoded, content_type)["inputs"].size == (3, 2)
    assert [decoder_encoder.decode(b"x", name) for name in content_types.AUDIO_TYPES] == [{"inputs": b"x"}] * 5
    assert decoder_encoder.encode_csv([{"inputs": "a"}]) == "inputs\r\na\r\n"
    assert decoder_encoder.decode_csv("inputs\r\na\r\n") == {"inputs": ["a"]}
    for convert in (decoder_encoder.decode, decoder_encoder.encode):
        with pytest.raises(UnsupportedFormatError):
            convert(b"", "a/b")


def test_a_script_loads_a_pipeline_through_the_toolkit(host):
    source = """
        from sagemaker_huggingface_inference_toolkit import transformers_utils as utils

        def model_fn(model_dir):
            task = utils.infer_task_from_model_architecture(f"{model_dir}/config.json")
            return utils.get_pipeline(task=task, model_dir=model_dir, device=-1)
    """
    model = host(script(source), OPTION_MODEL_ID=str(models.download(models.SQUAD)))
    question = {"question": "Where do I live?", "context": "I am Ana and I live in Porto."}
    assert model.post({"inputs": question}).json["answer"] == "Porto"


@pytest.mark.parametrize(("environ", "statuses"), [({}, [415, 507, 422]), (TOOLKIT, [400, 400, 400])])
def test_statuses_are_the_toolkits_own_under_its_compat(host, environ, statuses):
    source = """
        from sagemaker_inference.errors import GenericInferenceToolkitError

        def predict_fn(data, model):
            raise GenericInferenceToolkitError(422, "too short") if data else MemoryError()
    """
    model = host(script(source), **environ)
    replies = [model.post("<a/>", {"Content-Type": "application/xml"}), model.post([]), model.post([1])]
    assert [reply.status for reply in replies] == [reply.json["code"] for reply in replies] == statuses
    assert replies[2].json["message"] == "too short"


def test_under_the_toolkits_compat_a_script_needs_no_hook(host):
    files = {"code/inference.py": "print('no hooks')"}
    model = host(files, **TOOLKIT, OPTION_MODEL_ID=str(models.download(models.SQUAD)))
    table = model.post("question,context\nWho?,I am Ana.\n", {"Content-Type": "text/csv", "Accept": "text/csv"})
    assert table.body.startswith(b"score,start,end,answer\r\n")
    assert table.body.endswith(b",5,8,Ana\r\n")


# Records and streams


@pytest.mark.parametrize("label", ["application/json", "application/jsonlines"])
def test_each_line_gets_a_line(host, label):
    model = host(script("import json\ndef output_fn(result, accept): return json.dumps([result], indent=1), accept"))
    reply = model.post('{"inputs": 1}\n{"inputs": 2}\r\n{"inputs": 3}\n', {"Content-Type": label})
    assert (reply.lines, reply.headers["Content-Type"]) == ([[1], [2], [3]], "application/jsonlines")
    assert model.post('{\n"inputs":\n1}').json == [1]


WORDS = """
    import json

    def predict_fn(data, model, context):
        context.set_response_header(0, "X-Mine", "1")
        for word in data:
            open("made", "a").write(word)
            yield {"word": word[0] + word[1:]}
"""


def test_each_item_that_predict_fn_yields_is_sent_before_the_next_is_made(host, tmp_path):
    events = host(script(WORDS)).send(["first", "second"])
    first = next(events)
    assert (first.body, (tmp_path / "made").read_text()) == (b'{"word":"first"}\n', "first")
    assert first.headers == {"Content-Type": "application/jsonlines", "X-Mine": "1"}
    assert b"".join(event.body for event in events) == b'{"word":"second"}\n'


def test_a_stream_that_fails_or_cannot_be_one(host):
    model = host(script(WORDS))
    failure = {"code": 400, "type": "InternalServerException", "message": "string index out of range"}
    early = model.post([""])
    assert (early.status, early.json) == (400, failure)
    assert model.post(["a", ""]).lines == [{"word": "a"}, failure]
    assert model.post(["a", "b"], {"Accept": "text/csv"}).body == b"word\na\nb\n"
    assert model.post('["a", "b"]\n[]').lines == [[{"word": "a"}, {"word": "b"}], []]


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("return json.dumps(prediction)", b'{"word": "a"}\n{"word": "b"}\n'),
        ("return json.dumps(list(prediction))", b'[{"word": "a"}, {"word": "b"}]'),
        ("for item in prediction: yield item['word']", b"ab"),
        ("yield from prediction", b'{"word":"a"}\n{"word":"b"}\n'),
    ],
)
def test_output_fn_takes_a_stream_whole_or_item_by_item(host, statement, expected):
    model = host(script(f"{WORDS}\n    def output_fn(prediction, accept):\n        {statement}"))
    assert model.post(["a", "b"]).body == expected


def test_transform_fn_may_stream(host):
    source = "def transform_fn(model, data, content_type, accept): return (f'data: {c}\\n\\n' for c in data), 'text/a'"
    reply = host(script(source)).post("ab")
    assert (reply.body, reply.headers) == (b"data: a\n\ndata: b\n\n", {"Content-Type": "text/a"})


# transformers 4


def test_the_tokenizer_methods_of_transformers_4():
    transformers4.restore_on_import()
    tokenizer = transformers.AutoTokenizer.from_pretrained(models.download(models.SQUAD))
    pair = [101, 170, 102, 171, 172, 102]
    assert tokenizer.encode_plus("a", "b c", return_tensors="pt")["input_ids"].tolist() == [pair]
    assert tokenizer.encode_plus("a b", None, False)["input_ids"] == [170, 171]
    assert tokenizer.encode_plus(["a", "b"], is_split_into_words=True)["input_ids"] == [101, 170, 171, 102]
    padded = [tokenizer.encode_plus(text, max_length=4, pad_to_max_length=True)["input_ids"] for text in ("a", "a b c")]
    assert padded == [[101, 170, 102, 0], [101, 170, 171, 102]]
    assert tokenizer.batch_encode_plus([("a", "b c")])["input_ids"] == [pair]
    texts = np.array(["a", "a b"])
    assert tokenizer.batch_encode_plus(texts, padding=True)["attention_mask"] == [[1, 1, 1, 0], [1, 1, 1, 1]]
    with pytest.raises(TypeError, match="transformers<5"):
        tokenizer.encode_plus(["a", "b", "c"])


# What is missing

PIN = "add the line `transformers<5` to requirements.txt"
MISSING = [
    ("import cv2", "No module named 'cv2'. Add the package to requirements.txt, as the line `opencv-python-headless`."),
    ("import my_tool.parts", "as the line `my-tool` if that is the name it is published under."),
    ("from transformers import AutoModelWithLMHead", PIN),
    ("from transformers import AdamW", "`transformers<4.50`"),
    ("import transformers.modeling_tf_utils", PIN),
    ("import transformers; transformers.AutoModelForVision2Seq", PIN),
    ("from transformers import pipeline; pipeline('conversational')", "`transformers<4.42`"),
    ("from sagemaker_inference import model_server", "docs/handlers.md lists"),
    ("import djl_python.rolling_batch", "docs/handlers.md lists"),
]


@pytest.fixture
def check(tmp_path, monkeypatch):
    def check(files, **environ):
        with restoring(tmp_path):
            report = deployment.check_deployment(Flags(model=str(write(tmp_path, files))), environ, Host(2))
        return [f"{each.level} {each.message}" for each in report.models[0].findings if each.level != "ok"]

    monkeypatch.setattr(deployment, "run_probe", probe_here)
    return check


@pytest.mark.parametrize(("statement", "remedy"), MISSING)
def test_check_and_serve_name_what_a_function_lacks(check, host, statement, remedy):
    files = script(f"def predict_fn(data, model):\n    {statement}")
    (finding,) = check(files)
    assert (finding.startswith("warning inference.py:3: "), remedy in finding) == (True, True), finding
    message = host(files).post({}).json["message"]
    assert ("fails at code/inference.py:3: " in message, remedy in message) == (True, True), message


def test_a_package_of_the_extra_is_named_with_it():
    remedy = remedies.remedy_for(ModuleNotFoundError(name="sklearn"))
    assert remedy.endswith("as the line `scikit-learn`, or install the extra `rollserve[scripts]`.")


@pytest.mark.parametrize(
    "files",
    [
        {"code/inference.py": "import cv2"},
        {"code/inference.py": "def model_fn(model_dir):\n    'Loads.'\n    import os, cv2"},
        djl("import cv2"),
        djl("def handle(inputs):\n    import cv2"),
    ],
)
def test_an_import_that_stops_the_load_is_a_blocker(check, host, files):
    (finding,) = check(files)
    assert (finding.startswith("blocker"), "`opencv-python-headless`" in finding) == (True, True), finding
    with pytest.raises(StartupError, match="`opencv-python-headless`"):
        host(files)


def test_check_follows_the_users_own_imports_and_passes_over_optional_ones(check):
    source = """
        from typing import TYPE_CHECKING
        if TYPE_CHECKING:
            import absent_types

        def predict_fn(data, model):
            from parts import late
            try:
                import absent_speedup
            except ImportError:
                pass

        if __name__ == "__main__":
            import absent_trainer
    """
    parts = {"code/parts/late.py": "from . import later", "code/parts/later.py": "import yaml, fitz"}
    (finding,) = check(script(source) | parts | {"code/train.py": "import absent_trainer"})
    assert finding.startswith("warning later.py:1: No module named 'fitz'")


def test_what_uninstalled_requirements_name_is_not_reported(check):
    source = "def model_fn(model_dir):\n    import cv2, fitz\n    from transformers import AutoModelWithLMHead"
    unchecked, warning = check({"inference.py": source, "requirements.txt": "PyMuPDF>=1\ntransformers==4.57.6"})
    assert (unchecked.startswith("unchecked"), warning.startswith("warning"), "cv2" in warning) == (True, True, True)


@pytest.mark.parametrize(
    ("statement", "needs_pin"),
    [
        ("model.apply_chat_template(data, return_tensors='pt')", True),
        ("model.apply_chat_template(data, tokenize=False)", False),
        ("model.apply_chat_template(data, return_dict=True)", False),
        ("model.prepare_seq2seq_batch(data)", True),
        ("model.encode_plus(data)", False),
        ("model.pipeline('text-classification', return_all_scores=True)", True),
        ("model.from_pretrained('a', load_in_8bit=False)", False),
    ],
)
def test_check_names_the_pin_for_a_call_that_transformers_5_changed(check, statement, needs_pin):
    assert [PIN in finding for finding in check(script(f"def predict_fn(data, model): {statement}"))] == [
        True
    ] * needs_pin
