"""A double of NxD Inference 0.9.0."""
