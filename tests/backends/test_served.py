"""One real server for each vendor's entrypoint: the routes, stop strings and cancellation work on all of them."""

import os
import signal
from pathlib import Path

import psutil
import pytest
import torch
from transformers import AutoTokenizer

from tests.backends import rig
from tests.support import models
from tests.support.deploy import write
from tests.support.server import Server, eventually, is_running

ROOT = Path(__file__).parents[2]
OPENVINO_PYTHON = ROOT / ".venv-openvino/bin/python"
PROMPT = "The quick brown fox"

PROPERTIES = {
    "trtllm": ["engine=MPI", "option.rolling_batch=trtllm", "option.tensor_parallel_degree=2"],
    "neuronx": ["option.model_loader=tnx", "option.tensor_parallel_degree=2", "option.n_positions=256"],
    "vllm": ["option.rolling_batch=vllm", "option.dtype=fp32", "option.swap_spice=1", "option.max_logprobs=2"],
    "openvino": ["option.entryPoint=openvino", f"option.pythonExecutable={OPENVINO_PYTHON}", "option.quantize=int8"],
}


@pytest.fixture(scope="module", params=["trtllm", "neuronx", pytest.param("vllm", marks=rig.needs_vllm), "openvino"])
def server(request, tiny, tmp_path_factory):
    name, folder = request.param, tmp_path_factory.mktemp(request.param)
    if name == "openvino" and not OPENVINO_PYTHON.exists():
        pytest.skip("run `make openvino` first")
    lines = [f"option.model_id={tiny}", "option.max_rolling_batch_size=2", *PROPERTIES[name]]
    write(folder, {"model/serving.properties": "\n".join(lines), "bin/nvidia-smi": "#!/bin/sh\necho 0 1\n"})
    (folder / "bin/nvidia-smi").chmod(0o755)
    env = {"PYTHONPATH": f"{ROOT}:{rig.DOUBLES}", "OMP_NUM_THREADS": 1}
    if name == "neuronx":
        env["NEURON_RT_VISIBLE_CORES"] = "4-6"
    elif name == "vllm":
        env |= rig.VLLM_ON_CPU
    elif name == "trtllm":
        env |= {"PATH": f"{folder / 'bin'}:{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": "0,1"}
    with Server(folder, folder / "model", env=env) as server:
        server.entrypoint = name
        yield server.wait_until_ready()


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return AutoTokenizer.from_pretrained(tiny)


def test_the_tokens_are_those_of_transformers(server, tiny, tokenizer):
    assert f"importing the entrypoint {server.entrypoint}" in server.log
    prompt_ids, reference = tokenizer(PROMPT).input_ids, models.reference_model(tiny)
    tokens = server.invoke(PROMPT, max_new_tokens=10, details=True).json["details"]["tokens"]
    ids = [token["id"] for token in tokens]
    if server.entrypoint == "openvino":  # in int8, which moves the probabilities and may swap close rivals
        rows = reference(torch.tensor([prompt_ids + ids])).logits[0, len(prompt_ids) - 1 : -1].log_softmax(-1)
        assert all(token in best for token, best in zip(ids, rows.topk(3).indices.tolist(), strict=True))
        assert [token["log_prob"] for token in tokens] != pytest.approx(rows[range(10), ids].tolist(), abs=1e-3)
    else:
        assert ids == models.greedy(reference, prompt_ids, 10)


def test_every_dialect_gives_the_same_text_whole_or_streamed(server):
    text = server.text(PROMPT, max_new_tokens=20)
    assert (
        "".join(event["token"]["text"] for event in server.invoke(PROMPT, stream=True, max_new_tokens=20).events)
        == text
    )
    assert server.text(PROMPT, path="/generate", max_new_tokens=20) == text
    completion = {"prompt": PROMPT, "max_tokens": 20, "temperature": 0}
    assert server.post("/v1/completions", completion).json["choices"][0]["text"] == text
    chat = server.post("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3}).json
    assert chat["usage"]["prompt_tokens"] == len("user: Hi\n")


def test_a_stop_string_cuts_the_text(server):
    body = {"prompt": PROMPT, "max_tokens": 40, "temperature": 0}
    text = server.post("/v1/completions", body).json["choices"][0]["text"]
    stop = next(character for character in text[3:] if character.isascii() and character.isalnum())
    (choice,) = server.post("/v1/completions", body | {"stop": stop}).json["choices"]
    assert (choice["text"], choice["finish_reason"]) == (text.partition(stop)[0], "stop")


def test_clients_that_hang_up_disturb_nobody(server):
    expected = server.text(PROMPT, max_new_tokens=20)
    for _ in range(3):
        call = server.begin("Hello", stream=True, max_new_tokens=240, ignore_eos=True)
        assert b'"token"' in call.first_line()
        call.hang_up()
    assert server.text(PROMPT, max_new_tokens=20) == expected
    assert len(server.worker_pids) == 1


def test_a_refusal_names_the_parameter(server):
    name, value = ("typical_p", 0.5) if server.entrypoint == "vllm" else ("decoder_input_details", True)
    reply = server.invoke(PROMPT, details=True, **{name: value})
    assert (reply.status, name in reply.json["error"]) == (424, True)


def processes_of_the_engine(server):
    worker = psutil.Process(server.worker_pids[-1])
    return [child for child in worker.children() if "resource_tracker" not in "".join(child.cmdline())]


def test_an_idle_worker_whose_engine_dies_is_replaced(server):
    if server.entrypoint not in ("trtllm", "vllm"):
        assert processes_of_the_engine(server) == []
        return
    expected, (pid,) = server.text(PROMPT), server.worker_pids
    processes_of_the_engine(server)[-1].kill()
    eventually(lambda: not is_running(pid))
    eventually(lambda: server.get("/ping").status == 503)
    eventually(lambda: server.get("/ping").status == 200)
    assert server.text(PROMPT) == expected


@pytest.mark.parametrize("server", [pytest.param("vllm", marks=rig.needs_vllm)], indirect=True)
def test_a_key_that_vllm_knows_reaches_it_and_only_another_draws_a_warning(server):
    reply = server.post("/v1/completions", {"prompt": PROMPT, "max_tokens": 1, "logprobs": 3})
    assert (reply.status, "max allowed: 2" in reply.json["error"]["message"]) == (400, True)
    warnings = "".join(line for line in server.log.splitlines() if "WARN" in line and "option." in line)
    assert ("option.swap_spice" in warnings, "option.max_logprobs" in warnings) == (True, False)


def test_a_worker_has_its_own_devices_and_takes_its_processes_with_it(server):
    worker = psutil.Process(server.worker_pids[-1])
    if server.entrypoint == "neuronx":
        assert "Neuron cores: 4-5\n" in server.log
    assert worker.cmdline()[0].startswith(str(OPENVINO_PYTHON)) == (server.entrypoint == "openvino")
    ranks = [child.pid for child in processes_of_the_engine(server)]
    assert len(ranks) == {"trtllm": 2, "vllm": 1}.get(server.entrypoint, 0)
    if ranks:
        worker.send_signal(signal.SIGKILL)
        eventually(lambda: not any(map(is_running, ranks)))
