"""Downloads an adapter from the Hugging Face Hub."""

import os
from pathlib import Path

from rollserve.config.adapters import CONFIG_FILE, WEIGHT_FILES
from rollserve.errors import StartupError


def fetch_adapter(repository: str, revision: str | None = None) -> Path:
    """Only the config and the weights are fetched, and never any code."""
    import huggingface_hub  # The front-end rarely needs it.

    def download(weights: str) -> Path:
        token, patterns = os.environ.get("HF_API_TOKEN"), [CONFIG_FILE, weights]
        return Path(
            huggingface_hub.snapshot_download(repository, revision=revision, allow_patterns=patterns, token=token)
        )

    try:
        folder = download(WEIGHT_FILES[0])
        return folder if (folder / WEIGHT_FILES[0]).exists() else download(WEIGHT_FILES[1])
    except Exception as error:
        raise StartupError(
            f"There is no folder {repository}, and downloading it from the Hub failed: {' '.join(str(error).split())} "
            "Check the name, HF_TOKEN and the network."
        ) from error
