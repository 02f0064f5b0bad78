"""The wire format, read and written by the independent `msgpack` package."""

import socket
import struct
import subprocess
import sys

import msgpack
import pytest
from hypothesis import given, strategies as st

from rollserve.config.deployment import Flags, load_deployment
from rollserve.protocol import (
    Cancel,
    Failure,
    FrameReader,
    FromWorker,
    Load,
    Placement,
    ProtocolError,
    Step,
    Token,
    Update,
    frame,
)
from tests.support.server import scripted_model


def packed(message):
    payload = msgpack.packb(message)
    return struct.pack(">I", len(payload)) + payload


def test_a_frame_is_a_length_and_a_tagged_map():
    assert frame(Cancel(7)) == packed({"type": "Cancel", "id": 7})


TOKENS = st.builds(Token, st.integers(0, 2**31), st.text(), st.floats(-99, 0), st.booleans())
EVENTS = st.builds(Update, st.integers(1, 2**40), st.lists(TOKENS, max_size=3)) | st.builds(
    Failure, st.just(1), st.text()
)


@given(st.lists(st.builds(Step, st.lists(EVENTS, max_size=3)), max_size=4), st.integers(1, 50))
def test_frames_survive_being_cut_anywhere(messages, size):
    data, reader = b"".join(map(frame, messages)), FrameReader(FromWorker)
    assert [message for at in range(0, len(data), size) for message in reader.feed(data[at : at + size])] == messages


@pytest.mark.parametrize("data", [b"\xff\xff\xff\xff", packed({"type": "Nonsense"}), packed(5), b"\0\0\0\1\xc1"])
def test_a_bad_frame_is_a_protocol_error(data):
    with pytest.raises(ProtocolError):
        list(FrameReader(FromWorker).feed(data))


def test_a_real_worker_paces_itself_and_ends_each_request_once(tmp_path):
    (model,) = load_deployment(Flags(model=str(scripted_model(tmp_path))), {}).models
    ours, theirs = socket.socketpair()
    command = [sys.executable, "-m", "rollserve.worker", str(theirs.fileno())]
    with theirs:
        worker = subprocess.Popen(command, pass_fds=[theirs.fileno()])

    def generate(rid, prompt):
        generation = {"prompt": prompt, "sampling": {"max_new_tokens": 9999}}
        return packed({"type": "Generate", "id": rid, "generation": generation})

    with ours, ours.makefile("rb") as incoming:

        def receive():
            return msgpack.unpackb(incoming.read(struct.unpack(">I", incoming.read(4))[0]))

        ours.sendall(frame(Load(model, Placement((), 1, 1.0))))
        while receive()["type"] != "Ready":
            pass
        ours.sendall(generate(1, "FOREVER") + generate(2, "one two three") + generate(3, ""))
        steps, endings = [], []
        while len(endings) < 3:
            steps.append(receive()["events"])
            for event in steps[-1]:
                if "finish" in event or event["type"] == "Failure":
                    endings.append((event["id"], event.get("finish")))
                    if len(endings) == 2:
                        ours.sendall(packed({"type": "Cancel", "id": 1}) * 2 + packed({"type": "Cancel", "id": 2}))

    assert worker.wait(60) == 0
    assert sorted(endings) == [(1, "abort"), (2, "eos_token"), (3, None)]
    assert any({1, 2} <= {event["id"] for event in events} for events in steps), "one frame serves the whole batch"
    texts = [token[1] for events in steps for event in events if event["id"] == 2 for token in event["tokens"]]
    assert texts == ["one", " two", " three", ""]
