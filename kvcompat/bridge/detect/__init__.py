"""Find the user code in a model, and its convention."""
