"""A model server that runs DJL Serving (LMI) and SageMaker deployments without a JVM."""

__version__ = "0.1.0"
