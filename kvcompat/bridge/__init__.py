"""One model's translation between the dialect of its code and the installed transformers."""
