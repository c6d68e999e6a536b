"""`generate`: continuing from a filled cache, prompt lookup, and the hooks of old models."""
