"""The quantized layouts of safetensors checkpoints. `methods.py` is their table, and each has one reader."""
