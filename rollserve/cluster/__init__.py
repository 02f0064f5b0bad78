"""Many machines: Ray Serve runs replicas, each of which is one whole server behind a pass-through."""
