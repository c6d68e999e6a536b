"""The `kvcompat` command. Only `inside/` ever meets torch or transformers."""
