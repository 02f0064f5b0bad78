"""Every task but rolling-batch generation, on transformers' own models."""
