"""Rules for attention, its layer and its masks."""
