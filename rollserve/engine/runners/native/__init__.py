"""Llama-shaped decoders on CPU, a whole step in one call to a small C extension."""
