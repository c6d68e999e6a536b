"""Which releases a piece of code was written for. Nothing here calls that code, or imports torch or transformers."""
