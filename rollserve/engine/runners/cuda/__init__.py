"""The torch runner on NVIDIA GPUs: Triton attention, CUDA graphs, and sampling on the device."""
