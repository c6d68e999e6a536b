"""Building and loading models, configs and tokenizers."""
