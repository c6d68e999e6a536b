"""The only code that knows which transformers is installed."""
