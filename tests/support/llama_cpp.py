"""llama.cpp's own programs, as the judge of what a GGUF file means."""

import contextlib
import json
import os
import shutil
import subprocess
import urllib.request
from pathlib import Path

import numpy as np
import pytest

from benchmarks.peers.llama_server import serving

_SEARCHED = os.pathsep.join([os.environ["PATH"], str(Path(__file__).parents[2] / ".venv-llama" / "bin")])
SERVER, QUANTIZE = (shutil.which(name, path=_SEARCHED) for name in ("llama-server", "llama-quantize"))

needed = pytest.mark.skipif(not (SERVER and QUANTIZE), reason="needs llama-server and llama-quantize")


def quantize(source, kind, *options):
    target = source.with_name(f"model-{kind}.gguf")
    subprocess.run([QUANTIZE, *options, source, target, kind, "1"], capture_output=True, check=True)
    return target


class Client:
    def __init__(self, port):
        self._port = port

    def post(self, path, **body):
        with urllib.request.urlopen(f"http://127.0.0.1:{self._port}{path}", json.dumps(body).encode()) as reply:
            return json.load(reply)

    def tokenize(self, text, *, add_special=True):
        return self.post("/tokenize", content=text, add_special=add_special)["tokens"]

    def log_probabilities(self, token_ids, vocab_size):
        """Of the next token. The one that is drawn is made a whole character, or the server would hold it back."""
        options = {"n_predict": 1, "n_probs": vocab_size, "grammar": 'root ::= "a"'}
        (step,) = self.post("/completion", prompt=token_ids, **options)["completion_probabilities"]
        return np.array([each["logprob"] for each in sorted(step["top_logprobs"], key=lambda each: each["id"])])


@contextlib.contextmanager
def server(file):
    exact = ["-ctk", "f32", "-ctv", "f32", "-fa", "off"]
    with serving([SERVER, "-m", file, "-t", 1, "-c", 256, "-np", 1, "--no-warmup", "--offline", *exact]) as port:
        yield Client(port)
