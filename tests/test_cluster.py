"""Replicas on a real Ray cluster of one node, on loopback."""

import contextlib
import gzip
import http.client
import ipaddress
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from rollserve.cluster.__main__ import main
from rollserve.cluster.plan import Resources, Scale, plan_cluster, replica_share
from rollserve.config import environment
from rollserve.config.deployment import Flags
from rollserve.errors import StartupError
from tests.support.deploy import handle, write
from tests.support.scripted import journal
from tests.support.server import Server, eventually, is_running, scripted_model

# `ray start` would send a report to say that reports are off; a cluster from ray.init() sends none.
HEAD = """
import sys, ray
context = ray.init("local", num_cpus=4, num_gpus=2, include_dashboard=False, object_store_memory=80 << 20)
print(context.address_info["gcs_address"], flush=True)
sys.stdin.read()
"""
# Each of Ray Serve's replicas listens on every interface for gRPC, and no setting changes that.
SITECUSTOMIZE = """
import sys
if any(word.endswith("default_worker.py") for word in sys.orig_argv):
    from ray._common import tls_utils
    tls_utils.add_port_to_grpc_server = lambda server, at: server.add_insecure_port(at.replace("[::]", "127.0.0.1"))
"""
MIRROR = """
    reply = Output().add({
        "body": inputs.get_as_bytes().decode(),
        "headers": {name.lower(): value for name, value in inputs.get_properties().items()},
        "environ": dict(os.environ),
    })
    return reply.add_property("Set-Cookie", "who=first")
"""


class Cluster(Server):
    """The documented command, with the client of a lone server."""

    port = None

    def __init__(self, folder, environ, *arguments):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self._log_path = folder / "cluster.log"
        command = [sys.executable, "-m", "rollserve.cluster", *arguments, "--port", str(self.port)]
        with self._log_path.open("wb") as log:
            self.process = subprocess.Popen(command, cwd=folder, env=environ, stdout=log, stderr=log)

    def wait_until_ready(self):
        self.wait_for_log(f"ready on {self.url}")
        return self


@pytest.fixture(scope="module")
def head():
    with tempfile.TemporaryDirectory(prefix="ray") as home:  # short, since Ray's sockets go in it
        # Without this file Ray asks three clouds' metadata services where it is, even with usage statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
        Path(home, "sitecustomize.py").write_text(SITECUSTOMIZE)
        environ = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")} | {
            "HOME": home,
            "TMPDIR": home,
            "PYTHONPATH": os.pathsep.join(filter(None, [home, os.environ.get("PYTHONPATH")])),
            "CUDA_VISIBLE_DEVICES": "0,1",  # Ray only hands out their names
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps Ray on loopback
            "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "60",  # On busy cores the proxy starts slowly.
            "RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S": "60",
            "RAY_DEDUP_LOGS": "0",
            "RAY_enable_worker_prestart": "0",
            "RAY_prestart_worker_first_driver": "0",
            "RAY_memory_monitor_refresh_ms": "0",
        }
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with psutil.Popen([sys.executable, "-c", HEAD], env=environ, **pipes) as process:
            process.environ = environ | {"RAY_ADDRESS": process.stdout.readline().strip()}
            assert process.environ["RAY_ADDRESS"].startswith("127.0.0.1:")
            yield process
            started = process.children(recursive=True)
        for straggler in psutil.wait_procs(started, timeout=5)[1]:
            with contextlib.suppress(psutil.NoSuchProcess):
                straggler.kill()


def servers(head):
    """The replicas' server processes."""
    found = []
    for process in head.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if "rollserve.cluster.replica_server" in process.cmdline():
                found.append(process)
    return found


def socket_of(server):
    return Path(server.environ()["SERVING_INFERENCE_ADDRESS"].removeprefix("unix:"))


def answering_workers(cluster, count):
    """Sends requests until that many workers that are running have answered one, and returns their ids."""
    mark = os.urandom(4).hex()

    def ask():
        cluster.invoke(mark, path="/predictions/echo")
        pids = {pid for prompt, pid in journal(cluster.folder, "add") if prompt == mark and is_running(pid)}
        return len(pids) == count and pids

    return eventually(ask)


def hold(cluster, prompt):
    call = cluster.begin(f"FOREVER {prompt}", stream=True, path="/predictions/echo", max_new_tokens=50_000)
    assert "token" in json.loads(call.first_line())
    return call


def worker_with(cluster, prompt):
    return psutil.Process(dict(journal(cluster.folder, "add"))[f"FOREVER {prompt}"])


def test_a_model_that_fails_to_load_ends_the_command(head, tmp_path):
    (scripted_model(tmp_path / "broken") / "fail-loading").touch()
    with Cluster(tmp_path, head.environ, "broken") as cluster:
        assert cluster.process.wait(120) == 1
        assert re.search(r"^\S+ \S+ ERROR +broken: failed to load: the test said to fail$", cluster.log, re.MULTILINE)
    assert servers(head) == []
    assert list(Path(head.environ["TMPDIR"]).glob("rollserve-*")) == []


@pytest.fixture(scope="class")
def cluster(head, tmp_path_factory):
    """Starts with one replica, and is loaded until it has two."""
    folder = tmp_path_factory.mktemp("cluster")
    scripted_model(folder / "echo", "retry_threshold=0")
    write(folder / "mirror", handle(MIRROR))
    environ = head.environ | {"OPTION_ENV": "GREETING=hello", "SERVING_MAX_REQUEST_SIZE": "3000000"}
    arguments = "-m", "echo=./echo", "mirror=./mirror", "--replicas", "1:2", "--target-requests", "1"
    with Cluster(folder, environ, *arguments) as cluster:
        cluster.folder = folder / "echo"
        cluster.wait_until_ready()
        cluster.num_at_start = len(servers(head))
        calls = [hold(cluster, number) for number in range(8)]  # more than Ray would let in by default
        eventually(lambda: len(servers(head)) == 2)
        for call in calls:
            call.hang_up()
        yield cluster


class TestReplicas:
    def test_load_adds_a_replica_and_both_serve(self, cluster):
        assert cluster.num_at_start == 1
        assert len({psutil.Process(pid).ppid() for pid in answering_workers(cluster, 2)}) == 2

    def test_replicas_divide_the_node_and_get_the_settings(self, cluster):
        """Four cores and two GPUs, for two replicas of two workers each."""
        environs = [psutil.Process(pid).environ() for pid in answering_workers(cluster, 2)]
        assert sorted(environ["CUDA_VISIBLE_DEVICES"] for environ in environs) == ["0", "1"]
        assert [(environ["OMP_NUM_THREADS"], environ["GREETING"]) for environ in environs] == [("1", "hello")] * 2

    def test_routes_and_errors_are_the_servers_own(self, cluster):
        assert cluster.text("Grüße, 世界", path="/predictions/echo") == "Grüße, 世界"
        assert cluster.get("/ping").json["echo"] == {"status": "Healthy"}
        assert cluster.post("/v1/completions", {"model": "echo"}).json["error"]["type"] == "invalid_request_error"
        assert cluster.post("/predictions/mirror", b"a" * 4_000_000).status == 413
        assert cluster.get("//example.invalid/ping").status == 404
        reply = cluster.post("/invocations?model_name=echo", {"inputs": "a"}, {"X-Request-Id": "mine"})
        assert (reply.status, reply.headers.get_all("X-Request-Id")) == (200, ["mine"])

    def test_bodies_and_headers_pass_unchanged(self, cluster):
        large = "0123456789" * 200_000
        assert cluster.post("/predictions/mirror", large).json["body"] == large
        assert cluster.post("/predictions/mirror", iter([b"in ", b"chunks"])).json["body"] == "in chunks"
        packed = cluster.post("/predictions/mirror", gzip.compress(b"small"), {"Content-Encoding": "gzip"})
        assert (packed.json["body"], packed.headers["Set-Cookie"]) == ("small", "who=first")
        headers = cluster.post("/predictions/mirror", b"a", {"X-Mine": "1"}).json["headers"]
        assert (headers["x-mine"], headers["x-forwarded-for"]) == ("1", "127.0.0.1")
        assert not headers.keys() & {"cookie", "accept", "content-type", "user-agent"}

    def test_clients_cannot_manage_models(self, cluster, head):
        for headers in ({}, {"Connection": "X-Forwarded-For"}):
            assert cluster.post("/models", {"url": str(cluster.folder), "model_name": "more"}, headers).status == 403
        assert {socket_of(server).parent.stat().st_mode & 0o777 for server in servers(head)} == {0o700}

    @pytest.mark.parametrize("stream", [True, False])
    def test_a_client_that_leaves_cancels_its_request(self, cluster, stream):
        prompt = f"FOREVER leaving {stream}"
        call = cluster.begin(prompt, stream=stream, path="/predictions/echo", max_new_tokens=50_000)
        eventually(lambda: prompt in dict(journal(cluster.folder, "add")))
        call.hang_up()
        eventually(lambda: prompt in dict(journal(cluster.folder, "abort")))

    def test_nothing_leaves_loopback(self, cluster, head):
        ends = set()
        for process in [psutil.Process(cluster.process.pid), *head.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                ends |= {end.ip for link in process.net_connections() for end in (link.laddr, link.raddr) if end}
        addresses = [ipaddress.ip_address(end) for end in ends]
        assert addresses
        assert [ip for ip in addresses if not (getattr(ip, "ipv4_mapped", None) or ip).is_loopback] == []

    @pytest.mark.parametrize("victim", ["replica", "server", "worker"])
    def test_what_is_killed_leaves_nothing_and_is_replaced(self, cluster, victim):
        """With retry_threshold=0 a server gives up on an idle worker that dies, and only the health check notices."""
        before = answering_workers(cluster, 2)
        call = hold(cluster, victim)
        worker = worker_with(cluster, victim)
        server, replica = worker.parents()[:2]
        family, folder = [replica, *replica.children(recursive=True)], socket_of(server).parent
        if victim == "worker":  # One that dies with a request is always replaced, so this one is made idle first.
            call.hang_up()
            eventually(lambda: any(victim in prompt for prompt, _ in journal(cluster.folder, "abort")))
            answering_workers(cluster, 2)
        {"replica": replica, "server": server, "worker": worker}[victim].kill()

        if victim != "worker":
            with pytest.raises(http.client.IncompleteRead):  # so that half a reply cannot pass for a whole one
                call.finish()
        eventually(lambda: not any(is_running(process.pid) for process in family))
        assert not folder.exists()
        assert cluster.text("still here", path="/predictions/echo") == "still here"
        assert answering_workers(cluster, 2) & before == before - {worker.pid}

    def test_stopping_finishes_requests_and_leaves_nothing(self, cluster, head):
        family = [process for server in servers(head) for process in (server, *server.children())]
        (cluster.folder / "paused").touch()
        call = cluster.begin("the last words", path="/predictions/echo")
        eventually(lambda: "the last words" in dict(journal(cluster.folder, "add")))
        cluster.process.terminate()
        eventually(lambda: len(servers(head)) == 1)  # the idle replica has gone
        (cluster.folder / "paused").unlink()
        assert call.finish().json["generated_text"] == "the last words"
        assert cluster.process.wait(120) == 0
        assert [process for process in family if is_running(process.pid)] == []


@pytest.mark.parametrize(
    ("scale", "nodes", "share"),
    [
        (Scale(1, 1, 1), [(16, 0)], (16, 0)),
        (Scale(1, 3, 1), [(0, 0), (16, 0), (8, 0)], (4, 0)),
        (Scale(2, 4, 1), [(4, 0), (32, 4), (32, 4)], (16, 2)),
        (Scale(2, 2, 1, num_gpus=0), [(4, 0), (32, 4)], (4, 0)),
        (Scale(1, 50, 1, num_cpus=8, num_gpus=1), [(0, 0)], (8, 1)),
    ],
)
def test_shares(scale, nodes, share):
    assert replica_share(scale, [Resources(*node) for node in nodes]) == Resources(*share)


@pytest.mark.parametrize(("node", "remedy"), [((2, 0), "--cpus"), ((64, 2), "--gpus")])
def test_more_replicas_than_could_ever_run_are_refused(node, remedy):
    with pytest.raises(StartupError, match=f"Lower --replicas.*{remedy}"):
        replica_share(Scale(1, 3, 1), [Resources(*node)])


def test_every_setting_travels_and_nothing_of_the_machine():
    named = set(re.findall(r'"([A-Z]+_[A-Z_]*)"', Path(environment.__file__).read_text()))
    settings = dict.fromkeys({*named, "HF_MODEL_ID", "HF_TOKEN", "HF_API_TOKEN", "MODEL_SERVER_HOME", "OTEL_X"}, "")
    machine = {"PATH": "/bin", "HF_HOME": "/cache", "AWS_SECRET_ACCESS_KEY": "test", "CUDA_VISIBLE_DEVICES": "0"}
    assert "ENABLE_CUDA_GRAPHS" in named
    assert plan_cluster(Flags(model="org/name"), settings | machine).variables == settings


@pytest.mark.parametrize(
    ("arguments", "environ", "message"),
    [
        (["org/name"], {"OPTION_DTYPE": "wide"}, "OPTION_DTYPE"),
        (["org/name", "--port", "0"], {}, "Give one with --port"),
        ([], {"SAGEMAKER_MULTI_MODEL": "true"}, "would reach only one of them"),
        (["org/name"], {"SERVING_CERTIFICATE_FILE": "a.pem"}, "end TLS in a load balancer"),
        (["org/name"], {}, "Run `ray start --head`"),
    ],
)
def test_refusals(tmp_path, arguments, environ, message):
    environ = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")} | environ
    environ |= {"RAY_TMPDIR": str(tmp_path), "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    command = [sys.executable, "-m", "rollserve.cluster", *arguments]
    result = subprocess.run(command, env=environ, capture_output=True, text=True)
    assert (result.returncode, message in result.stderr, "Traceback" in result.stderr) == (1, True, False)


@pytest.mark.parametrize("replicas", ["0", "3:2", "1:", "1:2:3", "many"])
def test_malformed_replicas(replicas, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["org/name", "--replicas", replicas])
    assert "argument --replicas" in capsys.readouterr().err
