"""SageMaker's batch transform."""

import json

import pytest

from tests.support.server import added, eventually, scripted_model

JSON, LINES = {"Content-Type": "application/json"}, {"Content-Type": "application/jsonlines"}


def records(count):
    return "\n".join(json.dumps({"inputs": f"record {number}"}) for number in range(count))


def test_lines_that_are_labelled_json(echo):
    assert echo.post("/invocations", records(3), JSON).body == echo.post("/invocations", records(3), LINES).body
    assert echo.post("/invocations", json.dumps({"inputs": "one"}, indent=2), JSON).json == {"generated_text": "one"}
    assert "Line 3 is not valid JSON" in echo.post("/invocations", records(2) + "\n{", JSON).json["error"]
    assert "The body is not valid JSON" in echo.post("/invocations", '{\n"inputs": ', JSON).json["error"]


def test_records_take_turns_and_leave_room_for_others(start, tmp_path):
    folder = scripted_model(tmp_path / "model", "option.max_rolling_batch_size=4", "job_queue_size=5")
    server = start(folder)
    (folder / "paused").touch()
    batch = server.send("/invocations", records(2000), LINES)
    added(folder, 4)
    other = server.begin("other")
    eventually(lambda: server.metric("queue_depth") == 1997)
    assert server.post("/invocations", records(2000), LINES).status == 503
    (folder / "paused").unlink()
    assert other.finish().json == {"generated_text": "other"}
    assert [line["generated_text"] for line in batch.finish().events] == [f"record {number}" for number in range(2000)]


@pytest.mark.parametrize(
    ("environ", "expected"),
    [
        ({}, (1, "MULTI_RECORD", 6)),
        (
            {"SERVING_MAX_REQUEST_SIZE": 2_500_000, "SAGEMAKER_BATCH_STRATEGY": "SINGLE_RECORD"},
            (32, "SINGLE_RECORD", 2),
        ),
        ({"SAGEMAKER_MAX_PAYLOAD_IN_MB": 30, "SAGEMAKER_BATCH_STRATEGY": "SINGLE_RECORD"}, (3, "SINGLE_RECORD", 30)),
    ],
)
def test_execution_parameters(start, tmp_path, environ, expected):
    reply = start(scripted_model(tmp_path / "model"), env=environ).get("/execution-parameters").json
    assert reply == dict(zip(("MaxConcurrentTransforms", "BatchStrategy", "MaxPayloadInMB"), expected, strict=True))
