import contextlib
import gc
import os
import sys

import pytest
from hypothesis import HealthCheck, settings

from tests.support.checking import check_here
from tests.support.clients import openai_client
from tests.support.deploy import Deployed, write
from tests.support.loading import probe_here
from tests.support.mocks import DUMMY_AWS
from tests.support.models import SMOLLM, download
from tests.support.server import Server, scripted_model

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")
# Tests run side by side, and threads that wait for each other on busy cores take several times as long as one thread.
os.environ |= {"OMP_NUM_THREADS": "1", "OMP_WAIT_POLICY": "PASSIVE"}
gc.set_threshold(50_000)  # Each full collection walks all of torch and transformers.

# The processes take groups of tests in this order, so that no long group is left for the end.
LONGEST_GROUPS = ("test_exactness", "smollm", "test_faults", "test_cluster", "test_pipelines", "test_formatters")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Each file runs in one process. The files that use the `smollm` server all run in the same one, and share it."""
    sharing = {item.path for item in items if "smollm" in item.fixturenames}
    groups = {item: "smollm" if item.path in sharing else item.path.stem for item in items}
    for item, group in groups.items():
        item.add_marker(pytest.mark.xdist_group(group))
    items.sort(key=lambda item: (*LONGEST_GROUPS, groups[item]).index(groups[item]))


def pytest_make_parametrize_id(val, argname):
    """Bytes stay out of ids. An archive's hold the time, and processes that collect different ids run nothing."""
    return argname if isinstance(val, bytes) else None


@pytest.fixture
def start(tmp_path_factory):
    """Starts a server, which is stopped after the test."""
    with contextlib.ExitStack() as servers:

        def start(*arguments, wait=True, **options):
            server = servers.enter_context(Server(tmp_path_factory.mktemp("server"), *arguments, **options))
            return server.wait_until_ready() if wait else server

        yield start


@pytest.fixture
def check(tmp_path, monkeypatch):
    """Gives the findings of `rollserve check` as lines."""
    monkeypatch.setattr("rollserve.check.deployment.run_probe", probe_here)
    monkeypatch.setattr(sys, "dont_write_bytecode", sys.dont_write_bytecode)
    monkeypatch.setenv("SERVING_DOWNLOAD_DIR", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    return check_here


@pytest.fixture(scope="session")
def echo(tmp_path_factory):
    """A server whose engine says the prompt back."""
    folder = scripted_model(tmp_path_factory.mktemp("echo") / "model", chats=True)
    with Server(folder.parent, folder) as server:
        server.folder = folder
        yield server.wait_until_ready()


@pytest.fixture(scope="session")
def smollm(tmp_path_factory):
    """What `make serve` starts."""
    download(SMOLLM)
    with Server(tmp_path_factory.mktemp("smollm"), SMOLLM, env={"OMP_NUM_THREADS": 1}) as server:
        yield server.wait_until_ready()


@pytest.fixture(scope="session")
def empty_server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("empty")
    env = {"SERVING_LOAD_MODELS": "NONE", "SERVING_DOWNLOAD_DIR": folder / "cache", "PIP_NO_INDEX": 1}
    with Server(folder, env=env | {"ALLOW_REQUEST_HANDLER_OVERRIDE": "true", "OMP_NUM_THREADS": 1}) as server:
        yield server.wait_until_ready()


@pytest.fixture
def deploy(empty_server, tmp_path_factory):
    """Loads a model from its files, or from a folder. With `fails`, it returns why that was refused."""
    names = []

    def deploy(files, *, fails=False):
        folder = write(tmp_path_factory.mktemp("model"), files) if isinstance(files, dict) else files
        names.append(folder.name)
        reply = empty_server.post("/models", {"url": str(folder), "model_name": folder.name})
        assert reply.status == (400 if fails else 200), (reply.body, empty_server.log[-3000:])
        return reply.json["message"] if fails else Deployed(empty_server, folder.name, folder)

    yield deploy
    for name in names:
        empty_server.send(f"/models/{name}", method="DELETE").finish()


@pytest.fixture
def client(smollm):
    with openai_client(smollm) as client:
        yield client


@pytest.fixture
def aws(monkeypatch):
    """A mock of AWS on loopback, which boto3 finds here and in servers that the test starts."""
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    for name, value in (DUMMY_AWS | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.get_host_and_port()[1]}"}).items():
        monkeypatch.setenv(name, value)
    yield
    server.stop()


@pytest.fixture
def bucket(aws):
    """An empty S3 bucket named models."""
    import boto3

    bucket = boto3.Session().resource("s3").create_bucket(Bucket="models")
    yield bucket
    bucket.objects.delete()
