"""LoRA adapters: PEFT's files, what they do to a base model's layers, and loading them for an engine."""
