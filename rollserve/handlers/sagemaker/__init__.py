"""The sagemaker entrypoint: the hooks of the SageMaker Hugging Face toolkit, and its defaults for those left out."""
