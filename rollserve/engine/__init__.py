"""Our rolling batch: one scheduler and one sampler over interchangeable model runners. Token ids in and out."""
