"""The helpers of SageMaker's inference toolkit, without its model server."""
