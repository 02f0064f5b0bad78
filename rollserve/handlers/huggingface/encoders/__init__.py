"""Models that turn a text, or a pair of texts, into a vector or into scores."""
