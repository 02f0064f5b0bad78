"""Speculative decoding: a step also computes drafts of the next tokens, and keeps those that the sampler chooses."""
