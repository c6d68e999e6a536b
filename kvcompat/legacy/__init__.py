"""What old code expects to find in transformers."""
