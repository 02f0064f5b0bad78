"""`rollserve replay`: sends captured requests to a server, and compares the replies."""
