"""The built-in entrypoints. Each is a package whose `entrypoint` module plans a back-end, and then loads it."""
