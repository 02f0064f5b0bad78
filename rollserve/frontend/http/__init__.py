"""The HTTP server: routes, access control, and the writing of replies."""
