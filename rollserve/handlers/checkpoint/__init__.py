"""Finds and reads a Hugging Face checkpoint, for every built-in entrypoint."""
