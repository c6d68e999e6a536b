"""Read a modeling file of any release, the host's included, for the facts that the bridge needs about its family."""
