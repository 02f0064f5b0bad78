"""The huggingface entrypoint: generation on our own engine, and every other task on transformers' pipelines."""
