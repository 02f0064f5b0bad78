"""The vllm entrypoint: vLLM's engine, on this machine's GPUs or on a Ray cluster's."""
