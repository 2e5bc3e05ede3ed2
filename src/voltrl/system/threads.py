"""Torch's thread count decides the last bits of a result and a rank's share of the cores, so a run holds it fixed."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def keeping_thread_count() -> Iterator[None]:
    """Undo any change that the block makes. TorchRL's batches make one when they start, and another when they close."""
    threads = torch.get_num_threads()
    try:
        yield
    finally:
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
