"""Properties of the parsers that we wrote: what they are given is read as meant, or refused in their own words.

The examples are the same in every run. For a longer search among new ones:

    FUZZ_EXAMPLES=20000 pytest tests/test_parsers.py --timeout=0
"""

import contextlib
import gzip
import io
import json
import os
import struct

import msgpack
import numpy as np
import pytest
from hypothesis import example, given, settings, strategies as st
from hypothesis.extra import numpy as np_st

from djl_python.np_util import from_nd_list, to_nd_list
from rollserve.bodies.compression import Decompressor
from rollserve.bodies.forms import read_fields
from rollserve.bodies.payloads import CSV, JSON, JSON_LINES, TEXT, Payload, check_json_size
from rollserve.config.entries import Entry, printable
from rollserve.config.model import ModelConfig, ModelSettings
from rollserve.config.secrets import shown_location
from rollserve.config.specs import is_name, parse_specs
from rollserve.dialects import invocations
from rollserve.dialects.chat import ChatRequest
from rollserve.dialects.completions import CompletionRequest
from rollserve.dialects.lmi import LmiParameters
from rollserve.errors import InvalidRequestError, StartupError, UnsupportedMediaTypeError
from rollserve.protocol import (
    Cancel,
    FrameReader,
    FromWorker,
    Generate,
    Invocation,
    Invoke,
    ProtocolError,
    Step,
    Token,
    ToWorker,
    Update,
    frame,
)
from rollserve.worker.text.replies.formats import HERMES, LLAMA3, MISTRAL, PLAIN
from rollserve.worker.text.stops import safe_length
from tests.support.replies import read_reply

NUM_EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", 0))
fuzzed = settings(max_examples=NUM_EXAMPLES or 60, derandomize=not NUM_EXAMPLES)

MODEL = ModelConfig("model", None, None, ModelSettings())
AWKWARD = st.text('[]{}"\\ ,:aé<\n', max_size=6)
SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | AWKWARD
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(AWKWARD, inner, max_size=3), max_leaves=8
)


def joined(*pieces, max_size=12):
    return st.lists(st.sampled_from(pieces), max_size=max_size).map(pieces[0][:0].join)


@st.composite
def damaged(draw, originals):
    data = bytearray(draw(originals))
    for _ in range(draw(st.integers(1, 3))):
        at, patch = draw(st.integers(0, len(data))), draw(st.binary(max_size=4) | st.just(b"\xff" * 4))
        data[at : at + draw(st.sampled_from([len(patch), 0, 1]))] = patch
    return bytes(data)


def cut(whole, size):
    return [whole[at : at + size] for at in range(0, len(whole), size)]


# Frames

MESSAGES = [Cancel(3), Invoke(1, Invocation(b"body", {"a": "b"})), Step([Update(1, [Token(5, "é", -1.0)])])]
TAGGED = st.dictionaries(st.sampled_from(["id", "events", "generation", "invocation", "text"]), VALUES)


def read_frames(message_type, pieces):
    reader, messages = FrameReader(message_type), []
    try:
        for piece in pieces:
            for message in reader.feed(piece):
                messages.append(frame(message))
    except ProtocolError:
        messages.append("refused")
    return messages


@fuzzed
@given(
    damaged(joined(*(bytes(frame(message)) for message in MESSAGES), max_size=3)),
    st.sampled_from([ToWorker, FromWorker]),
    st.integers(1, 9),
)
def test_damaged_frames_read_the_same_however_they_are_cut(data, message_type, size):
    assert read_frames(message_type, cut(data, size)) == read_frames(message_type, [data])


@fuzzed
@given(st.sampled_from(["Generate", "Invoke", "Cancel"]), TAGGED)
def test_a_whole_frame_of_any_shape_gives_one_message_or_a_refusal(tag, fields):
    payload = msgpack.packb({"type": tag, **fields}, default=str)
    assert len(read_frames(ToWorker, [struct.pack(">I", len(payload)) + payload])) == 1


# Compressed bodies and forms


def decompressed(pieces):
    decompressor = Decompressor("gzip")
    try:
        body = b"".join(part for piece in pieces for part in decompressor.feed(piece))
        decompressor.finish()
    except InvalidRequestError:
        return None
    return body


MEMBERS = st.lists(st.binary(max_size=20) | st.just(bytes(3 << 20)), min_size=1, max_size=2)


@fuzzed
@given(MEMBERS, st.data(), st.sampled_from([1, 7, 1 << 16]))
def test_gzip_is_read_whole_or_refused_however_it_is_cut_or_damaged(members, data, size):
    packed = b"".join(gzip.compress(member, mtime=0) for member in members)
    assert decompressed(cut(packed, size)) == b"".join(members)
    changed = data.draw(damaged(st.just(packed)) | st.integers(1, len(packed)).map(lambda end: packed[:end]))
    body = decompressed(cut(changed, size))
    assert body is None or body == gzip.decompress(changed)


FIELDS = st.lists(
    st.tuples(st.text("aß ;=", max_size=4), joined(b"\r\n", b"--", b"A", b"\xff", b"\n--B")), min_size=1, max_size=3
).filter(lambda fields: not any(b"\r\n--B" in b"\r\n" + value for _, value in fields))


@fuzzed
@given(FIELDS, st.data())
def test_a_form_is_read_as_written_and_half_of_one_is_refused(fields, data):
    head = b'--B\r\nContent-Disposition: form-data; name="%s"\r\n\r\n'
    body = b"".join(head % name.encode() + value + b"\r\n" for name, value in fields) + b"--B--"
    content_type = "multipart/form-data; boundary=B"
    assert read_fields(Payload(body, content_type)) == fields
    with pytest.raises(InvalidRequestError):
        read_fields(Payload(body[: data.draw(st.integers(0, len(body) - 1))], content_type))
    with contextlib.suppress(InvalidRequestError):
        read_fields(Payload(data.draw(damaged(st.just(body))), content_type))


@fuzzed
@given(
    st.text("a1/?#@:% ", max_size=4), st.text("a/.@ ", max_size=4), st.sampled_from(["?SECRET", "?a=b c@d&e=SECRET"])
)
def test_no_password_or_query_is_shown(password, path, query):
    assert "SECRET" not in shown_location(f"https://me:SECRET{password}SECRET@host/{path}{query}")


# Load specs

NAMES = st.from_regex(r"[a-z0-9_][a-z0-9_.-]{0,5}", fullmatch=True)
SPEC_PIECES = (
    "a",
    "org/name",
    "s3://",
    "https://",
    "file:",
    "djl://",
    ".zip",
    "%00",
    "%ff",
    "é",
    *"=:[]/~?.,; \0\udc80",
)


@fuzzed
@given(st.lists(st.tuples(NAMES, NAMES, st.sampled_from(["org/name", "s3://b/k=v", "https://h/m.zip?a=b:c"]))))
def test_specs_are_read_as_written(models):
    text = ", ".join(f"{name}:{version}:Python:0;1={location}" for name, version, location in models)
    specs = parse_specs(Entry("load_models", text, "--models"))
    assert [(spec.name, spec.version, spec.remote or spec.overrides[-1].value) for spec in specs] == models


@fuzzed
@given(joined(*SPEC_PIECES, max_size=6))
@example("~\0")
def test_any_spec_gives_usable_names_or_a_refusal_with_its_source(text):
    try:
        specs, refusal = parse_specs(Entry("load_models", text, "--models")), None
    except StartupError as error:
        specs, refusal = [], str(error)
    assert all(is_name(spec.name) for spec in specs)
    assert refusal is None or refusal.startswith("--models: ")


# NDList, .npy and .npz

ARRAYS = np_st.arrays(st.sampled_from(["<f4", ">i8", "u1", "?"]), np_st.array_shapes(min_dims=0, min_side=0))


def saved(save, array):
    save(file := io.BytesIO(), array)
    return file.getvalue()


ENCODINGS = st.sampled_from([to_nd_list, *(lambda a, save=save: saved(save, a) for save in (np.save, np.savez))])


@fuzzed
@given(ARRAYS, ENCODINGS)
def test_arrays_survive_each_encoding(array, encode):
    np.testing.assert_array_equal(from_nd_list(encode(array))[0], array)


@pytest.mark.filterwarnings("ignore")  # numpy's, about headers that only just parse
@fuzzed
@given(damaged(st.builds(lambda array, encode: encode(array), ARRAYS, ENCODINGS)))
def test_damaged_arrays_never_outgrow_their_bytes(data):
    with contextlib.suppress(InvalidRequestError):
        assert sum(array.nbytes for array in from_nd_list(data)) <= len(data)


# Tool calls

CALL_PIECES = (
    *("<tool_call>", "</tool_call>", "<|python_tag|>", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "f", "{}", "NaN"),
    *('{"name": "f", "arguments": ', '{"name": "f"}', '{"a": ', '"\\ud800"', *' \n;,{}[]<"\\'),
)
WRITERS = {
    HERMES: lambda arguments: f'<tool_call>\n{{"name": "f", "arguments": {arguments}}}\n</tool_call>\n',
    LLAMA3: lambda arguments: f'{{"name": "f", "parameters": {arguments}}}; ',
    MISTRAL: lambda arguments: f"[TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{arguments}",
}


def read_calls(convention, pieces):
    is_forced = convention is PLAIN
    reply = read_reply(
        pieces, calls=convention, schemas={"f": None}, is_call_forced=is_forced, max_calls=1 if is_forced else None
    )
    return reply.text, reply.calls


@fuzzed
@given(st.sampled_from(list(WRITERS)), st.lists(st.dictionaries(AWKWARD, VALUES), max_size=3), st.integers(1, 9))
def test_calls_are_read_as_written(convention, arguments, size):
    text = "".join(WRITERS[convention](json.dumps(each, ensure_ascii=False)) for each in arguments)
    content, calls = read_calls(convention, cut(text, size))
    assert (content, [json.loads(call.text) for call in calls]) == ("", arguments)


@fuzzed
@given(st.sampled_from([*WRITERS, PLAIN]), joined(*CALL_PIECES), st.integers(1, 9))
@example(HERMES, "<tool_call>" + "[" * 5000 + "]" * 5000, 9)
def test_any_text_reads_the_same_however_it_is_cut_and_none_is_lost(convention, text, size):
    content, calls = read_calls(convention, [text])
    assert read_calls(convention, cut(text, size)) == (content, calls)
    assert calls or content == text


@pytest.mark.parametrize("arguments", ['{"a": NaN}', '{"a": 1e999}', "{a: 1}"])
def test_a_call_that_is_not_json_is_content_and_the_next_is_still_read(arguments):
    content, calls = read_calls(HERMES, [WRITERS[HERMES](arguments), WRITERS[HERMES]("{}")])
    assert (content, [call.text for call in calls]) == (WRITERS[HERMES](arguments).rstrip(), ["{}"])


@fuzzed
@given(st.text("ab", max_size=8), st.lists(st.text("ab", min_size=1, max_size=5), max_size=3))
def test_exactly_what_may_begin_a_stop_string_is_held(text, stops):
    starts = [at for at in range(len(text)) for stop in stops if stop.startswith(text[at:]) and stop != text[at:]]
    if not any(stop in text for stop in stops):
        assert safe_length(text, stops) == min(starts, default=len(text))


# Bodies


def depth_of(value):
    children = value.values() if isinstance(value, dict) else value if isinstance(value, list) else None
    return 0 if children is None else 1 + max(map(depth_of, children), default=0)


@fuzzed
@given(VALUES, st.booleans())
def test_brackets_in_strings_do_not_count_as_depth(value, ensure_ascii):
    text, depth = json.dumps([[value]], ensure_ascii=ensure_ascii), depth_of(value) + 2
    check_json_size(text, "It", max_depth=depth)
    with pytest.raises(InvalidRequestError, match="nested too deeply"):
        check_json_size(text, "It", max_depth=depth - 1)


def assert_sendable_or_refused(payload):
    """Whatever the front-end accepts, a worker must be able to read."""
    with contextlib.suppress(InvalidRequestError, UnsupportedMediaTypeError):
        for generation in invocations.parse(payload, None, MODEL).generations[:2]:
            assert read_frames(ToWorker, [frame(Generate(1, generation))]) != ["refused"]


BODY_PIECES = (
    b"inputs",
    b"text",
    b'{"inputs": "a"}',
    b"\xef\xbb\xbf",
    b"\xff\xfe",
    *cut(b'a,;\t"\r\n\0\x1a\xe9 {[', 1),
)
CHARSETS = (
    "",
    *(f"; charset={name}" for name in ("utf-16", "utf-7", "hex", "punycode", "unicode_escape", "undefined")),
)


@fuzzed
@given(joined(*BODY_PIECES), st.sampled_from([JSON, JSON_LINES, CSV, TEXT]), st.sampled_from(CHARSETS))
def test_any_bytes_are_a_request_or_a_refusal(body, media_type, charset):
    assert_sendable_or_refused(Payload(body, media_type + charset))


def fields_of(shape):
    return st.dictionaries(st.sampled_from(shape.__struct_fields__), VALUES, max_size=2)


def chat_with(message, tool_parameters, fields):
    tools = [{"function": {"name": "f", "parameters": tool_parameters}}]
    return {"messages": [{"role": "assistant", **message}], "tools": tools, **fields}


PAST_CALLS = st.builds(lambda value: {"tool_calls": [{"function": {"name": "f", "arguments": {"a": value}}}]}, VALUES)
BODIES = st.one_of(
    st.builds(
        lambda inputs, fields: {"inputs": inputs, "parameters": fields}, st.just("a") | VALUES, fields_of(LmiParameters)
    ),
    st.builds(lambda fields: {"prompt": "a", **fields}, fields_of(CompletionRequest)),
    st.builds(chat_with, PAST_CALLS, st.dictionaries(AWKWARD, VALUES, max_size=2), fields_of(ChatRequest)),
)


@fuzzed
@given(BODIES)
@example(chat_with({"content": "a"}, {"maximum": 2**64}, {}))
def test_any_fields_are_a_request_or_a_refusal(body):
    assert_sendable_or_refused(Payload(json.dumps(body).encode()))


@fuzzed
@given(st.text(st.characters()))
def test_printable_escapes_what_is_not_and_nothing_else(text):
    assert printable(text).isprintable()
    assert printable(text) == "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
