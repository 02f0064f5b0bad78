"""The HTTP process: routes, dialects, the model registry and the worker pools. Never imports torch."""
