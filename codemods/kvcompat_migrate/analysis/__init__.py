"""What the code means: the facts that several rules share."""
