"""GGUF files, as the config and the tensors that transformers would have."""
