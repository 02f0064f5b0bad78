import contextlib

import pytest
from hypothesis import HealthCheck, settings

from tests.support.models import SMOLLM, download
from tests.support.server import Server, scripted_model

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.fixture
def start(tmp_path_factory):
    """Starts a server, which is stopped after the test."""
    with contextlib.ExitStack() as servers:

        def start(*arguments, wait=True, **options):
            server = servers.enter_context(Server(tmp_path_factory.mktemp("server"), *arguments, **options))
            return server.wait_until_ready() if wait else server

        yield start


@pytest.fixture(scope="session")
def echo(tmp_path_factory):
    """A server whose engine says the prompt back."""
    folder = scripted_model(tmp_path_factory.mktemp("echo") / "model")
    with Server(folder.parent, folder) as server:
        yield server.wait_until_ready()


@pytest.fixture(scope="session")
def smollm(tmp_path_factory):
    """What `make serve` starts."""
    download(SMOLLM)
    with Server(tmp_path_factory.mktemp("smollm"), SMOLLM) as server:
        yield server.wait_until_ready()
