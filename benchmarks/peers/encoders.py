"""all-MiniLM-L6-v2 on ONNX Runtime or OpenVINO, in process. It prints the texts a second of each workload.

usage: python -m benchmarks.peers.encoders onnxruntime|openvino fp32|int8 SEED

The peer gets the batches that an ideal server would form: the texts of all clients together, sorted by length. It is
measured with several sizes of batch, and the best counts.
"""

import json
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download

from benchmarks.embedding_workloads import WORKLOADS, load_tokenizer, make_requests
from rollserve.host import usable_cpus

_EXPORT = "Xenova/all-MiniLM-L6-v2"
_FILES = {"fp32": "onnx/model.onnx", "int8": "onnx/model_quantized.onnx"}
_BATCH_SIZES = {"query": (1,), "queries": (4, 8, 16), "passages": (1, 2, 8)}

Forward = Callable[[dict[str, Any]], Any]


def _onnxruntime(path: str) -> Forward:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = usable_cpus()
    session = onnxruntime.InferenceSession(path, options)
    return lambda feed: session.run(None, feed)[0]


def _openvino(path: str) -> Forward:
    import openvino

    compiled = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return lambda feed: compiled(feed)[0]


def _rate(forward: Forward, requests: list[list[str]], num_clients: int, batch_size: int) -> float:
    tokenizer = load_tokenizer()
    tokenizer.enable_padding()
    start = time.perf_counter()
    for first in range(0, len(requests), num_clients):
        texts = sorted((text for request in requests[first : first + num_clients] for text in request), key=len)
        for done in range(0, len(texts), batch_size):
            rows = tokenizer.encode_batch_fast(texts[done : done + batch_size])
            ids, mask = np.array([row.ids for row in rows]), np.array([row.attention_mask for row in rows])
            states = forward({"input_ids": ids, "attention_mask": mask, "token_type_ids": ids * 0})
            (states * mask[..., None].astype(np.float32)).sum(1)
    return sum(map(len, requests)) / (time.perf_counter() - start)


def main(runtime: str, precision: str, seed: str) -> None:
    forward = {"onnxruntime": _onnxruntime, "openvino": _openvino}[runtime](hf_hub_download(_EXPORT, _FILES[precision]))
    rates = []
    for name, workload in WORKLOADS.items():
        requests, clients = make_requests(name, int(seed)), workload.clients
        sample = requests[: len(requests) // 6]
        _rate(forward, sample, clients, _BATCH_SIZES[name][-1])  # to warm up
        best = max(_BATCH_SIZES[name], key=lambda size: _rate(forward, sample, clients, size))
        rates.append(_rate(forward, requests, clients, best))
    print(json.dumps(rates))


if __name__ == "__main__":
    main(*sys.argv[1:])
