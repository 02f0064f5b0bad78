"""Runs DJL handlers and formatters as services of a rollserve worker. Not part of the public surface."""
