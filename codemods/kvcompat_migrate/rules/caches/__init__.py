"""Rules for code that reads, changes or passes a cache."""
