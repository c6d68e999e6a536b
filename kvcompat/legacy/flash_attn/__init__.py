"""A stand-in for the `flash_attn` package, in plain torch, for machines on which its kernels do not run."""
