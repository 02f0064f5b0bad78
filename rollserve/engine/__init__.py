"""The rolling batch: one scheduler and one sampler over interchangeable runners. It sees only token ids."""
