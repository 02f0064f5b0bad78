"""Reads a model's reply, while it is written, as reasoning, text and tool calls."""
