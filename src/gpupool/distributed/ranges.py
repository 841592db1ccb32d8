"""Dividing layers by hand. A pool's own placement, which weighs memory and speed, is in `planning`."""


def get_layer_range_for_worker(total_layers: int, num_workers: int, worker_idx: int) -> tuple[int, int]:
    """A half-open range, for the `layers` setting. Where shares cannot be equal, the first are larger."""
    if not 0 <= worker_idx < num_workers <= total_layers:
        raise ValueError(
            f"There is no range for worker {worker_idx} of {num_workers} in {total_layers} layers. "
            "Count workers from 0, and give each at least one layer."
        )
    share, extra = divmod(total_layers, num_workers)
    start = worker_idx * share + min(worker_idx, extra)
    return start, start + share + (worker_idx < extra)
