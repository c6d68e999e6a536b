"""What is known of a file before any rule runs."""
