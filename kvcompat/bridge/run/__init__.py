"""The ways to run one call of a decoder."""
