"""The sagemaker entrypoint: the hooks of the SageMaker Hugging Face toolkit, and its defaults for those left out."""

from rollserve.handlers.sagemaker.handler import load_backend

__all__ = ["load_backend"]
