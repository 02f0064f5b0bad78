"""Each dialect parses a body into generations, and renders their updates in its own format."""
