"""Rewrite KV-cache code written for old transformers releases. Imports neither torch nor transformers."""
