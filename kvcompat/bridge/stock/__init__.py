"""Stock attention and layers, as old code builds and calls them."""
