"""A real server process on a loopback port, and a plain HTTP client for it."""

import http.client
import json
import os
import re
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.support.models import SMOLLM, download
from tests.support.scripted import journal

_CONFIGURING = ("OPTION_", "SERVING_", "SAGEMAKER_", "HF_MODEL_", "HF_TASK", "OMP_NUM_THREADS")


def eventually(condition, timeout_s=120):
    """Waits for a true value. The limit only keeps a broken test from hanging."""
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)
    return value


def scripted_model(folder, *lines, chats=False):
    """A model folder whose entrypoint is scripted.py, with these extra lines in its serving.properties."""
    folder.mkdir(parents=True, exist_ok=True)
    if chats:
        (folder / "chats").touch()
    own = [
        f"option.entryPoint={Path(__file__).with_name('scripted.py')}",
        f"option.model_id={download(SMOLLM)}",
    ]
    (folder / "serving.properties").write_text("\n".join([*own, *lines]))
    return folder


def added(folder, count):
    """Waits until so many requests have reached the scripted engine."""
    return eventually(lambda: len(journal(folder, "add")) >= count and journal(folder, "add"))


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def events(self):
        """The objects of a jsonlines or sse stream."""
        lines = (line.removeprefix(b"data: ") for line in self.body.split(b"\n"))
        return [json.loads(line) for line in lines if line and line != b"[DONE]"]


class Call:
    """A request that has been sent."""

    def __init__(self, port, method, path, body, headers):
        self._connection = http.client.HTTPConnection("127.0.0.1", port, timeout=120)
        if isinstance(body, dict | list):
            body, headers = json.dumps(body), {"Content-Type": "application/json", **headers}
        self._connection.request(method, path, body, headers)
        self._response, self._read = None, b""

    def first_line(self):
        self._response = self._connection.getresponse()
        self._read = self._response.readline()
        return self._read

    def finish(self):
        response = self._response or self._connection.getresponse()
        try:
            return Reply(response.status, response.headers, self._read + response.read())
        finally:
            self.hang_up()

    def hang_up(self):
        if self._response:
            self._response.close()
        self._connection.close()


class Server:
    def __init__(self, folder, *arguments, env=None, port=0, prefix=()):
        self._log_path = folder / "server.log"
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(_CONFIGURING)}
        own = {"CUDA_VISIBLE_DEVICES": "", "DJL_CACHE_DIR": str(folder / "cache")}
        with self._log_path.open("wb") as log:
            self.process = subprocess.Popen(
                [*prefix, sys.executable, "-m", "rollserve", "serve", *map(str, arguments), "--port", str(port)],
                cwd=folder,
                env={**inherited, **own, **{k: str(v) for k, v in (env or {}).items()}},
                stdout=log,
                stderr=log,
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        print(self.log)  # pytest shows it when the test fails
        self.process.terminate()
        try:
            self.process.wait(40)
        finally:
            self.process.kill()

    @property
    def log(self):
        return self._log_path.read_text()

    @property
    def port(self):
        return int(self.wait_for_log(r"listening on https?://127\.0\.0\.1:(\d+)")[1])

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    @property
    def worker_pids(self):
        """Of every worker that has loaded, in order."""
        return [int(pid) for pid in re.findall(r"loaded in \S+ s \(pid (\d+)\)", self.log)]

    def wait_for_log(self, pattern):
        def search():
            has_exited, log = self.process.poll() is not None, self.log
            match = re.search(pattern, log)
            assert match or not has_exited, f"the server exited:\n{log}"
            return match

        return eventually(search)

    def wait_until_ready(self):
        self.wait_for_log("ready on ")
        return self

    def failure(self):
        """Waits for the server to refuse to start, and returns its one error message."""
        assert self.process.wait(120) == 1
        assert "Traceback" not in self.log
        (message,) = re.findall(r" ERROR +(.*)", self.log)
        return message

    def send(self, path, body=None, headers=None, method="POST"):
        return Call(self.port, method, path, body, headers or {})

    def post(self, path, body=None, headers=None):
        return self.send(path, body, headers).finish()

    def get(self, path, headers=None):
        return self.send(path, None, headers, "GET").finish()

    def metric(self, name, **labels):
        """The sum of the samples that have these labels."""
        families = text_string_to_metric_families(self.get("/metrics").body.decode())
        samples = (sample for family in families for sample in family.samples if sample.name == f"rollserve_{name}")
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def connect(self, data=b""):
        """A bare connection, on which this has been sent."""
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=120)
        connection.sendall(data)
        return connection

    def begin(self, inputs, *, stream=False, path="/invocations", **parameters):
        return self.send(path, {"inputs": inputs, "parameters": parameters, "stream": stream})

    def invoke(self, inputs, **options):
        return self.begin(inputs, **options).finish()

    def text(self, inputs, **options):
        reply = self.invoke(inputs, **options)
        assert reply.status == 200, reply.body
        return reply.json["generated_text"]
