"""The entrypoints. Each module has `load_backend(context)`, and imports its vendor library only when chosen."""
