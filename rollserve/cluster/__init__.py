"""Serving on many machines: each Ray Serve replica proxies to one whole server."""
