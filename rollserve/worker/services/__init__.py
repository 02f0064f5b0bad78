"""The services that a worker's loop can run: generation, and dynamic batches of calls."""
