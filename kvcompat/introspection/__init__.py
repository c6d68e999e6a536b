"""Reading functions and stack frames: whose code it is, and what it says. Nothing here calls that code."""
