import importlib.util

import pytest

pytest.register_assert_rewrite("tests.backends.rig")

from tests.backends import rig  # noqa: E402
from tests.backends.tiny import save_tiny_checkpoint  # noqa: E402

# `make test` runs these in the environment that has OpenVINO.
collect_ignore = [] if importlib.util.find_spec("openvino_genai") else ["test_openvino.py"]


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return save_tiny_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def cache(tmp_path_factory):
    """Shared, so that a model is exported once."""
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def doubles(tmp_path):
    """Stands in for the hardware of every vendor."""
    with rig.vllm_on_cpu(), rig.doubles(), rig.own_environment(tmp_path / "cache"):
        yield
