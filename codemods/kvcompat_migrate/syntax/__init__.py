"""Reading and editing Python source. Nothing here knows about transformers."""
