"""The worker process: it loads one model and serves the front-end's requests."""
