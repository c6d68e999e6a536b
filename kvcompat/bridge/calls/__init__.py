"""The arguments and masks of each convention."""
