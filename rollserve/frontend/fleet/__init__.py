"""The loaded models and their worker processes: placement, queues, supervision and restarts. It knows no HTTP."""
