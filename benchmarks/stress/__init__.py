"""Requests near every limit, sent beside a stream and a health check that they must not disturb."""
