"""The ways to run a model's forward pass: native, torch and fallback."""
