"""Both sides of a row get the same cores."""

import os


def keep_to_cores(count: int) -> None:
    """Confine this process, and those that it starts, to its first `count` cores. Only Linux can do that."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:count])
