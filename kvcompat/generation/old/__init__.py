"""The internals of `generate` that old code calls or overrides."""
