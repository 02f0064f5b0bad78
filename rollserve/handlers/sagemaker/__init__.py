"""The sagemaker entrypoint: the hooks of the SageMaker Hugging Face toolkit, and its defaults for those left out."""

from rollserve.handlers.sagemaker.handler import check_access, default_model_context, judge_script, load_backend

__all__ = ["check_access", "default_model_context", "judge_script", "load_backend"]
