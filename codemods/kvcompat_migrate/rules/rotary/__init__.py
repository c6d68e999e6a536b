"""Rules for rotary embeddings and their settings."""
