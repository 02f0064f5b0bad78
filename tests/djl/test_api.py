"""The classes and helpers of djl_python, without a server."""

import asyncio
import contextlib
import datetime
import importlib
import io
import json
import struct
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, strategies as st
from hypothesis.extra import numpy as arrays
from PIL import Image

from djl_python import Input, Output, PairList, SessionManager, session_utils, test_model
from djl_python.async_utils import handle_streaming_response
from djl_python.encode_decode import decode, encode
from djl_python.np_util import from_nd_list, to_nd_list
from djl_python.request_io import Sequence, TextGenerationOutput, TextInput, Token
from rollserve.errors import InvalidRequestError
from tests.support.deploy import djl, write
from tests.support.hosted import restoring

IMPORTS = {
    "": "Input Output PairList Session SessionManager __version__",
    ".inputs": "Input",
    ".outputs": "Output",
    ".pair_list": "PairList",
    ".input_parser": "input_formatter init_handler prediction_handler",
    ".encode_decode": "decode encode decode_csv encode_csv",
    ".output_formatter": "output_formatter TextGenerationOutput",
    ".request_io": "TextInput RequestInput RequestOutput TextGenerationOutput Sequence Token",
    ".huggingface": "HuggingFaceService handle",
    ".tensorrt_llm": "TRTLLMService",
    ".transformers_neuronx": "TransformersNeuronXService",
    ".streaming_utils": "StreamingUtils",
    ".async_utils": "create_non_stream_output create_stream_chunk_output handle_streaming_response",
    ".session_manager": "Session SessionManager",
    ".session_utils": "create_session close_session get_session session_non_stream_output_formatter",
    ".sklearn_handler": "SklearnHandler handle",
    ".xgboost_handler": "XGBoostHandler handle",
    ".lmi_vllm.vllm_async_service": "VLLMHandler handle",
    ".np_util": "to_nd_list from_nd_list",
    ".test_model": "TestHandler create_request create_concurrent_batch_request decode_encoded_output_binary",
}


def request(body, content_type=None):
    made = Input()
    made.content.add("data", bytearray(body))
    made.properties.update({"content-type": content_type} if content_type else {})
    return made


@pytest.mark.parametrize("module", IMPORTS)
def test_imports(module):
    assert set(IMPORTS[module].split()) <= set(dir(importlib.import_module(f"djl_python{module}")))


def test_importing_everything_loads_no_torch():
    code = f"import sys\n{''.join(f'import djl_python{name};' for name in IMPORTS)}\nprint('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_pair_list():
    pairs = PairList(["a"], [1])
    pairs.add("a", 2)
    pairs.add("ignored", None)
    pairs.add(pair=("b", 3), index=0)
    pairs.add_all(PairList(pair_map={"c": 4}))
    assert (pairs.get_keys(), pairs.get_values(), pairs.size()) == (["b", "a", "a", "c"], [3, 1, 2, 4], 4)
    assert (pairs.get("a"), pairs.get("z"), pairs.key_at(0), pairs.value_at(3)) == (1, None, "b", 4)


def test_input():
    assert (Input().is_empty(), Input().get_as_bytes(), request(b"").is_empty()) == (True, None, False)
    made = request(b'{"a": 1}', "application/json; charset=utf-8")
    made.content.add("first", bytearray(b"x,y\n1,2"), index=0)
    assert made.get_data() == made.get_as_json(0) == {"a": 1}
    assert made.get_as_csv("first") == [{"x": "1", "y": "2"}]
    assert (made.get_property("Content-Type")[:4], made.get_property("absent")) == ("appl", None)
    assert (made.is_batch(), made.get_batch_size(), made.get_batches()) == (False, 1, [made])
    with pytest.raises(KeyError):
        made.get_as_bytes("absent")


def test_output():
    value = {"é": np.float32(0.5), "a": np.arange(2), "t": datetime.date(2024, 1, 2)}
    output = Output().add_as_json(value).add("text", "k", batch_index=1).add([1])
    assert output.content.values[0].decode() == '{\n  "é":0.5,\n  "a":[\n    0,\n    1\n  ],\n  "t":"2024-01-02"\n}'
    assert (output.content.keys, output.properties) == ([None, "batch_1.k", None], {})
    with pytest.raises(ValueError, match="Out of range"):
        Output().add_as_json(float("nan"))
    assert Output.binary_encode({"last": True}) == b"\0\1\0\0\0\4last\0\0\0\4True"
    failed = Output().error(ValueError("no"))
    assert json.loads(failed.content.values[0]) == {"code": 424, "message": "invoke handler failure", "error": "no"}


def test_ndlist_bytes():
    expected = b"\0\0\0\1\0\4NDAR\0\0\0\3\0\0\7default\0\7FLOAT32" + struct.pack(">iqi", 1, 2, 1) + b"\0?<\0\0\0\x08"
    assert to_nd_list(np.array([1, 2], np.float32)) == expected + struct.pack("<2f", 1, 2)


DTYPES = arrays.integer_dtypes() | arrays.unsigned_integer_dtypes() | arrays.floating_dtypes() | arrays.boolean_dtypes()


@given(st.lists(arrays.arrays(DTYPES, arrays.array_shapes(min_dims=0, min_side=0)), max_size=3))
def test_ndlist_round_trip(items):
    for before, after in zip(items, from_nd_list(to_nd_list(items)), strict=True):
        np.testing.assert_array_equal(before, after)
        assert (before.shape, before.dtype.name) == (after.shape, after.dtype.name)


@given(st.integers(4, 65), st.integers(0, 255))
def test_a_damaged_ndlist_is_read_or_refused(at, byte):
    encoded = to_nd_list(np.ones((1, 2), np.int32))
    with pytest.raises(InvalidRequestError):
        from_nd_list(encoded[:at])
    encoded[at] = byte
    with contextlib.suppress(InvalidRequestError):
        assert from_nd_list(encoded)[0].nbytes == 8


def test_decode_and_encode():
    Image.new("RGB", (3, 2)).save(png := io.BytesIO(), "PNG")
    assert decode(request(b""), None) == {"inputs": ""}
    assert decode(request(b"hi"), "text/plain") == {"inputs": ["hi"]}
    assert decode(request(b"question,context\nq,c"), "text/csv") == {"inputs": [{"question": "q", "context": "c"}]}
    assert decode(request(png.getvalue()), "image/png")["inputs"].size == (3, 2)
    assert decode(request(b"\1"), "application/octet-stream") == {"inputs": b"\1"}
    for content_type in ("tensor/npz", "tensor/ndlist"):
        encode(output := Output(), [np.arange(3)], content_type)
        assert output.properties == {"Content-Type": content_type}
        assert decode(request(output.content.values[0]), content_type)["inputs"][0].tolist() == [0, 1, 2]
    encode(output := Output(), [{"label": "a,b", "score": 1}], "text/csv")
    assert output.content.values == [b'label,score\n"a,b",1\n']


def test_get_next_token_suits_both_generations_of_callers():
    sequence = Sequence([Token(1, "a"), Token(2, "b")], finish_reason="length")
    token, is_first, is_last = sequence.get_next_token()
    assert (token.text, is_first, is_last) == ("a", True, False)
    token, index, is_first, is_last = sequence.get_next_token()
    assert (token.text, index, is_first, is_last) == ("b", 1, False, True)
    assert sequence.get_next_token() == (None, False, False)


HANDLER = djl(
    """
    suffix = None

    def handle(inputs):
        global suffix
        suffix = suffix or inputs.get_properties()["suffix"]
        if inputs.is_empty():
            return None
        output = Output()
        for index, part in enumerate(inputs.get_batches()):
            output.add(part.get_as_json()["text"] + suffix, batch_index=index)
        return output

    def rolling(inputs):
        output = Output()
        for part in inputs.get_batches():
            is_last = not part.get_as_bytes()
            output.add(Output.binary_encode({"data": "." if is_last else part.get_as_json()["text"], "last": is_last}))
        return output
    """,
    "option.suffix=!",
)


def test_test_handler(tmp_path):
    script = """
        from djl_python.test_model import *
        handler = TestHandler("model/model.py")
        print(extract_output_as_string(handler.inference(create_json_request({"text": "a"}))))
        print(extract_output_as_string(handler.inference_batch([{"text": "b"}, {"text": "c"}]), "batch_1."))
        handler.serving_properties["handler"] = "rolling"
        print(handler.inference_rolling_batch([{"text": "d"}, {"text": "e"}]))
    """
    write(tmp_path, {"try.py": script, "in.json": '{"text": "f"}', **{f"model/{k}": v for k, v in HANDLER.items()}})
    assert (
        subprocess.check_output([sys.executable, "try.py"], cwd=tmp_path, text=True) == "a!\nc!\n{0: 'd.', 1: 'e.'}\n"
    )
    command = [sys.executable, "-m", "djl_python.test_model", "--model-dir", "model", "--input", "in.json"]
    assert subprocess.check_output([*command, "--parameters", "suffix=?"], cwd=tmp_path) == b"f?"


def test_request_builders():
    made = test_model.create_npz_request([np.arange(2)])
    assert (made.get_data()[0].tolist(), made.get_property("device_id")) == ([0, 1], "-1")
    assert test_model.create_text_request("a").get_data() == "a"
    assert test_model.extract_output_as_numpy(Output().add_as_numpy(np.arange(2)))[0].tolist() == [0, 1]


def test_a_request_and_a_reply_print_as_in_djl():
    made = test_model.create_json_request(json_data={"a": 1}, key="mine")
    assert str(made) == "properties: {'device_id': '-1', 'content-type': 'application/json'}\nmine: {'a': 1}"
    assert str(request(b"{", "application/json")).endswith("data: bytearray(b'{')")
    shown = json.loads(str(Output(201).add(b"a", 1)))
    assert shown == {"code": 201, "message": "OK", "properties": {}, "content": {"1": "type: <class 'bytearray'>"}}


def test_a_test_can_run_a_finalizer_and_read_an_errors_type():
    assert (Output().finalize(max, 1, 2).execute_finalize(), Output().execute_finalize()) == (2, None)
    assert Output().error("no").get_property("content-type") == "application/json"


def test_a_test_batch_holds_only_what_it_was_given():
    properties = [{"eula": "true", "Content-type": "application/json"}, {}]
    batch = test_model.create_concurrent_batch_request([{"a": 1}, [2]], properties, {"model_id": "m"})
    assert [(part.properties, part.get_as_json()) for part in batch.get_batches()] == [
        (properties[0], {"a": 1}),
        ({}, [2]),
    ]
    assert batch.content.keys == ["batch_000_data", "batch_001_data"]
    assert (batch.get_property("model_id"), batch.get_property("batch_size"), batch.function_name) == ("m", 2, "handle")


def test_an_input_that_is_no_file_is_the_text_itself():
    made = test_model.create_request(["note=a=b", '{"text": "c=d"}'], None)
    assert (made.get_as_string("note"), made.get_data()) == ("a=b", {"text": "c=d"})


def test_a_test_passes_settings_and_headers_with_its_request(tmp_path):
    source = """
        start = None

        def handle(inputs):
            global start
            start = start or inputs.get_property("start") + open("sibling").read()
            output = Output()
            for part in [] if inputs.is_empty() else inputs.get_batches():
                text = start + part.get_property("mine") + inputs.get_property("suffix")
                output.add(Output.binary_encode({"data": text, "last": True}))
            return output
    """
    with restoring(write(tmp_path, djl(source, "option.suffix=!") | {"sibling": "b"})):
        handler = test_model.TestHandler("model.py", str(tmp_path))
        assert handler.inference_rolling_batch([{}], [{"mine": "c"}], {"start": "a"}) == {0: "abc!"}


def test_a_test_can_feed_tokens_to_an_output_formatter():
    output = TextGenerationOutput(1, TextInput())
    output.set_next_token(Token(1, "a"))
    assert output.sequences[0].get_next_token() == (Token(1, "a"), True, False)
    output.set_next_token(Token(2, "b"), is_last_token=True)
    assert output.sequences[0].get_next_token() == (Token(2, "b"), False, True)


def test_a_csv_of_numbers():
    assert decode(request(b"1,2\n3,4"), "text/csv", require_csv_headers=False).tolist() == [[1, 2], [3, 4]]


def test_a_stream_of_chunks_becomes_outputs():
    async def chunks():
        for chunk in ("a", "b", None, "never"):
            yield chunk

    def join(chunk, history, mark):
        return "".join([*history, chunk, mark]), False, [*history, chunk]

    async def read():
        return [output async for output in handle_streaming_response(chunks(), join, True, mark="!")]

    steps = [test_model.decode_encoded_output_binary(output.content.values[0]) for output in asyncio.run(read())]
    assert [(step["data"], step.get("code")) for step in steps] == [("a!\n", None), ("ab!\n", None), ("\n", "424")]


def test_an_async_handlers_sessions(tmp_path):
    manager, made = SessionManager({"sessions_path": tmp_path}), Input()
    output = session_utils.session_non_stream_output_formatter(
        asyncio.run(session_utils.create_session((manager, made)))
    )
    header = session_utils.HEADER_SAGEMAKER_SESSION_ID
    session_id = made.properties[header] = output.get_property(header).partition("; Expires=")[0]
    assert session_utils.get_session(manager, made).session_id == session_id
    closed, again = (asyncio.run(session_utils.close_session((manager, made))) for _ in range(2))
    assert (closed["data"], again["code"]) == ({"result": f"Session {session_id} closed"}, 424)
