"""Models with their own modeling files, and stock models outside the bridge's families."""
