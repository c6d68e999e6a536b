"""What a package's own code shows of its date."""
