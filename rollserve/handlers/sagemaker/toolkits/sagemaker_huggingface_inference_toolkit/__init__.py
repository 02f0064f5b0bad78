"""The helpers of SageMaker's Hugging Face toolkit, without its model server."""
