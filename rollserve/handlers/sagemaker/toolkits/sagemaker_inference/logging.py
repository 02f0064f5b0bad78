"""The toolkit's logger, whose records go to the server's log."""

import logging


def get_logger() -> logging.Logger:
    return logging.getLogger("sagemaker-inference")


def configure_logger() -> None:
    """The worker has configured logging already."""
