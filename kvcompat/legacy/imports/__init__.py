"""Names and modules that transformers has removed."""
