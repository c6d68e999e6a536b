"""One way to work with the installed transformers, whichever release it is."""
