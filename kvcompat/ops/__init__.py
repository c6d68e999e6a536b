"""Plain tensor functions. They patch nothing, and keep no state of a call."""
