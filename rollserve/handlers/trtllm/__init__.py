"""The trtllm entrypoint: TensorRT-LLM's LLM API, on a checkpoint or on a prebuilt engine."""
