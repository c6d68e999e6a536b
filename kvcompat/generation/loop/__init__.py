"""The steps of a `generate` that kvcompat runs."""
