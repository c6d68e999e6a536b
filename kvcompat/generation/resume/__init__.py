"""Continue from a filled cache."""
