"""Each dialect parses a body into generations, and renders their one stream of updates in its own shapes."""
