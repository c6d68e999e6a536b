"""What `install` changes for the caches that keep to a budget."""


def apply() -> None:
    pass
