"""Imports a model's own code, gives it what its old container had, and explains what it still lacks."""
