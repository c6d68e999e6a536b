"""One model's translation between the convention of its code and the installed transformers."""
