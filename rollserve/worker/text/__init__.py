"""Turns text into tokens and back, in the same way for every engine."""
