"""`rollserve check`: whether a deployment will start, from all that can be known without its weights."""
