"""The worker process: loads an entrypoint, and turns text into tokens and back for whichever engine it gave."""
