"""Finding out how a decoder attends, by watching it read a few tokens."""
