"""Metrics, /status and the log."""

import json
import logging
import re
from pathlib import Path

from hypothesis import given, strategies as st

from rollserve import logs
from tests.support.deploy import ECHO, handle, write
from tests.support.server import eventually


def test_metrics_count_what_clients_see(smollm):
    names = ["prompt_tokens_total", "cached_tokens_total", "generated_tokens_total"]
    names += [f"{name}_seconds_count" for name in ("queue_wait", "time_to_first_token", "time_between_tokens")]
    body = {"prompt": "Metrics are counted. " * 10, "max_tokens": 5, "ignore_eos": True, "temperature": 0}
    before = list(map(smollm.metric, names))
    first, second = (smollm.post("/v1/completions", body).json["usage"] for _ in range(2))
    cached = second["prompt_tokens_details"]["cached_tokens"]
    assert cached > 0
    grown = [smollm.metric(name) - old for name, old in zip(names, before, strict=True)]
    assert grown == [2 * first["prompt_tokens"], cached, 10, 2, 2, 8]

    call = smollm.send("/v1/completions", body | {"max_tokens": 4000, "stream": True})
    call.first_line()
    assert smollm.metric("batch_size") == 1
    assert 0 < smollm.metric("kv_cache_usage") < 1
    gone = smollm.metric("requests_total", status="499")
    call.hang_up()
    eventually(lambda: smollm.metric("kv_cache_usage") == smollm.metric("batch_size") == 0)
    assert smollm.metric("requests_total", status="499") == gone + 1


def test_labels_stay_bounded(empty_server, deploy):
    model = deploy(ECHO)
    for path in ("/made-up", "/predictions/made-up", "/models/made-up", f"/predictions/{model.name}?made-up"):
        empty_server.post(path, "x")
    assert empty_server.metric("requests_total", route="unmatched", status="404") >= 1
    assert empty_server.metric("workers_ready", model=model.name) == 1
    empty_server.send(f"/models/{model.name}", method="DELETE").finish()
    text = empty_server.get("/metrics").body.decode()
    assert "made-up" not in text
    assert model.name not in text


def test_djls_route_filters_by_name_and_the_docs_list_every_metric(echo):
    lines = echo.get("/server/metrics?name[]=rollserve_workers_ready").body.decode().splitlines()
    assert [line for line in lines if line[0] != "#"] == ['rollserve_workers_ready{model="model"} 1.0']
    names = re.findall(r"# TYPE rollserve_(\w+)", echo.get("/metrics").body.decode())
    page = (Path(__file__).parents[2] / "docs/observability.md").read_text()
    assert names
    assert [name for name in names if f"`{name}`" not in page] == []


def test_status(echo):
    (model,) = echo.get("/status").json["models"]
    assert (model["label"], model["status"], model["generates"]) == ("model", "Healthy", True)
    assert [(worker["state"], worker["pid"]) for worker in model["workers"]] == [("READY", echo.worker_pids[-1])]
    sources = {setting["key"]: setting["source"] for setting in model["settings"]}
    assert (sources["option.entryPoint"], sources["batch_size"]) == (f"{echo.folder}/serving.properties:1", "default")


def test_one_request_id_from_the_header_through_the_worker_in_json(start, tmp_path):
    files = handle("""
        import logging
        print("no end of line", end="")
        logging.warning("two\\nlines")
        raise ValueError("broken")
    """)
    server = start(write(tmp_path, files), env={"SERVING_LOG_FORMAT": "json", "SERVING_ACCESS_LOG": "true"})
    assert server.post("/invocations?private", "private", {"X-Request-Id": "abc"}).headers["X-Request-Id"] == "abc"
    server.wait_for_log("ValueError: broken")
    records = [json.loads(line) for line in server.log.splitlines()]
    assert any(record["message"] == "no end of line" for record in records)
    ours = {record["level"]: record for record in records if record.get("request_id") == "abc"}
    assert (ours["WARNING"]["message"], ours["WARNING"]["worker"]) == ("two\nlines", f"{tmp_path.name}[0]")
    assert re.fullmatch(r"the handler failed\nTraceback.*ValueError: broken", ours["ERROR"]["message"], re.DOTALL)
    assert (ours["INFO"]["route"], ours["INFO"]["status"]) == ("/invocations", 424)
    assert "private" not in server.log


def test_a_failed_generation_is_logged_with_its_id_and_without_its_prompt(echo):
    reply = echo.post("/invocations", {"inputs": "my private UNDECODABLE"}, {"X-Request-Id": "r-1"})
    assert b"Traceback" not in reply.body
    echo.wait_for_log(r"ERROR +model\[0\]: \[r-1\] Decoding the output failed")
    assert "my private" not in echo.log


@given(st.text(st.characters()), st.binary(max_size=8))
def test_any_text_reaches_the_log_as_text(text, printed):
    record = logging.makeLogRecord({"msg": f"<{text}>", "levelno": logging.ERROR, "levelname": "ERROR"})
    *_, relayed = logs.read_line(printed + logs.WorkerFormatter().format(record).encode())
    assert relayed.text == json.loads(logs.JsonFormatter().format(record))["message"]
    assert relayed.level == logging.ERROR
    assert all(line.isprintable() and " ERROR " in line for line in logs.TextFormatter().format(record).split("\n"))
