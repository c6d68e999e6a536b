"""The searches that the host no longer has, or now runs to other results."""
