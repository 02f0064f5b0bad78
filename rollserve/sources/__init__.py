"""Brings a model's files and packages onto this machine, into a cache that is always safe to delete."""
