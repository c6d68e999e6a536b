"""Cache classes."""
