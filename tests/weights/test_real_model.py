"""SmolLM2, quantized by other people's code, answers sensibly."""

import shutil

import pytest

from benchmarks.peers.gguf_file import write_gguf
from rollserve.sampling import Sampling
from tests.support import llama_cpp, models, quantizers as q
from tests.support.engines import run, tokens
from tests.support.loading import context_for, load_backend

MESSAGES = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture
def folder(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)


@pytest.mark.parametrize(
    "writer",
    [q.awq(64), q.gptq(4, 32, sym=False, order_by=str), q.compressed_tensors("FP8_DYNAMIC"), q.bitsandbytes("nf4")],
    ids=["awq", "gptq", "fp8", "nf4"],
)
def test_safetensors(folder, writer):
    quantized, reference = q.quantize(models.download(models.SMOLLM), folder, writer)
    for settings in ({}, {"OPTION_QUANTIZE": "int8"}):
        backend = load_backend(context_for(quantized, **settings))
        text = backend.tokenizer.apply_chat_template(
            MESSAGES, chat_template=backend.tokenizer.get_chat_template(), tokenize=False, add_generation_prompt=True
        )
        prompt = backend.tokenizer.encode(text, add_special_tokens=False)
        (answer,) = tokens(run(backend.engine, [(prompt, Sampling(max_new_tokens=8))]))
        assert backend.tokenizer.decode(answer).startswith("The capital of France is Paris")
        assert settings or answer == models.greedy(models.reference_model(reference), prompt, 8)


@llama_cpp.needed
def test_a_gguf_file_over_http(folder, start):
    write_gguf(models.download(models.SMOLLM), folder / "floats.gguf")
    file = llama_cpp.quantize(folder / "floats.gguf", "Q4_K_M")
    body = {"messages": MESSAGES, "temperature": 0, "max_tokens": 60}
    server = start(file)
    ours = server.post("/v1/chat/completions", body).json
    assert "Q4_K+Q5_0+Q6_K+Q8_0 weights, float32 activations" in server.log
    with llama_cpp.server(file) as client:
        theirs = client.post("/v1/chat/completions", **body)
    assert ours["choices"][0]["message"]["content"].startswith("The capital of France is Paris")
    assert ours["choices"][0]["finish_reason"] == "stop"
    assert ours["usage"]["prompt_tokens"] == theirs["usage"]["prompt_tokens"]
