"""Sizes as the settings give them."""

GB = 2**30  # bytes: the one that cards are sold by


def gigabytes(size: float | None) -> int | None:
    """In bytes. None, which is no cap, stays None."""
    return None if size is None else int(size * GB)
