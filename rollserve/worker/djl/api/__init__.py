"""The classes and functions that user code imports from `djl_python`."""
