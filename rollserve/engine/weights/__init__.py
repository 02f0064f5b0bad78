"""A checkpoint's weights on disk, in any format, as tensors with transformers' names. Nothing here needs a runner."""
