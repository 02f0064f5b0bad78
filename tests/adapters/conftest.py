import pytest
from transformers import AutoTokenizer

from tests.backends.tiny import save_tiny_checkpoint
from tests.support import models
from tests.support.adapters import save_adapter, with_adapter
from tests.support.gpu import device  # noqa: F401


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    return save_tiny_checkpoint(tmp_path_factory.mktemp("base"), max_position_embeddings=4096)


@pytest.fixture(scope="session")
def three(base, tmp_path_factory):
    """Adapters of one shape."""
    return [save_adapter(base, tmp_path_factory.mktemp("adapter"), seed) for seed in range(3)]


@pytest.fixture(scope="session")
def expected(base):
    """The tokens that peft generates with an adapter, or with None."""
    tokenizer = AutoTokenizer.from_pretrained(base)

    def expected(adapter, prompt="Hello", length=8):
        return models.greedy(with_adapter(base, adapter), tokenizer.encode(prompt), length)

    return expected
