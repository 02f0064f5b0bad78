"""No process imports torch or transformers while the native runner serves."""

import re
import shutil

import pytest

from benchmarks.peers.gguf_file import write_gguf
from tests.support import adapters, models, quantizers

IMPORTS_LOGGED = {"PYTHONPROFILEIMPORTTIME": 1, "OMP_NUM_THREADS": 1, "OPTION_MAX_MODEL_LEN": 256}
LIBRARIES = {"torch", "transformers"}
DIALOG = [{"role": "user", "content": "Is it so?"}]


def imported(server):
    names = set(re.findall(r"import time:.*\| +(\w+)", server.log))
    assert {"aiohttp", "tokenizers"} <= names  # The first is the front-end's, and the second a worker's.
    return names


def generate_in_every_way(server, **choice):
    sampled = {"temperature": 0.9, "top_p": 0.9, "seed": 1, "frequency_penalty": 0.5, "logprobs": True}
    constrained = {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": {"enum": [7]}}}}
    replies = [
        server.post("/v1/chat/completions", {"messages": DIALOG, "max_tokens": 4, **options, **choice})
        for options in ({}, sampled, constrained)
    ]
    assert [reply.status for reply in replies] == [200] * 3, [reply.body for reply in replies]
    assert replies[2].json["choices"][0]["message"]["content"].strip() == "7"
    assert server.invoke("Hello", max_new_tokens=3, repetition_penalty=1.2, decoder_input_details=True).status == 200


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    return models.save_tiny_chat(tmp_path_factory.mktemp("tiny"), **sizes)


def test_a_real_model_with_speculation(start, tiny):
    server = start(models.download(models.SMOLLM), env=IMPORTS_LOGGED | {"OPTION_SPECULATIVE_DRAFT_MODEL": tiny})
    generate_in_every_way(server)
    assert server.metric("drafted_tokens_total")
    assert not LIBRARIES & imported(server)


def test_quantizing_and_a_requests_adapter(start, tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    adapters.save_adapter(tiny, folder / "adapters" / "mine", **adapters.KINDS["dora"])
    server = start(folder, env=IMPORTS_LOGGED | {"OPTION_ENABLE_LORA": "true", "OPTION_QUANTIZE": "int8"})
    generate_in_every_way(server, model="mine")
    assert (
        server.text("Hello", max_new_tokens=4)
        != server.post(
            "/invocations", {"inputs": "Hello", "adapters": "mine", "parameters": {"max_new_tokens": 4}}
        ).json["generated_text"]
    )
    assert not LIBRARIES & imported(server)


@pytest.mark.parametrize("kind", ["adapter", "awq", "gguf"])
def test_other_kinds_of_checkpoint(start, tiny, tmp_path, kind):
    if kind == "adapter":
        model = adapters.save_adapter(tiny, tmp_path / "adapter")
    elif kind == "awq":
        model, _ = quantizers.quantize(tiny, tmp_path, quantizers.awq(32))
    else:
        write_gguf(tiny, model := tmp_path / "model.gguf", "F16")
    server = start(model, env=IMPORTS_LOGGED)
    generate_in_every_way(server)
    assert not LIBRARIES & imported(server)


@pytest.mark.parametrize(
    ("model", "inputs"),
    [
        (models.MINILM, ["I love it"]),
        (models.RERANKER, [{"text": "Paris", "text_pair": "France"}]),
        (models.SST2, ["I love it"]),
        (models.NER, ["Ada lives in Paris"]),
    ],
)
def test_encoders(start, model, inputs):
    server = start(models.download(model), env={"PYTHONPROFILEIMPORTTIME": 1, "OMP_NUM_THREADS": 1})
    assert len(server.post("/invocations", {"inputs": inputs}).json) == 1
    assert not LIBRARIES & imported(server)


def test_check_says_whether_the_libraries_are_needed_and_why(check, tiny):
    assert "ok model: llama, without torch and transformers" in check(tiny)
    assert re.search(
        r"llama, with transformers \S+ and torch \S+, because .*runner", check(tiny, OPTION_RUNNER="torch")
    )
