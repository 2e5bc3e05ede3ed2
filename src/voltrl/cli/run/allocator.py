"""This file tunes the C library's allocator and Python's garbage collector for training."""

import atexit
import ctypes
import gc
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # the numbers of mallopt's parameters


def keep_freed_memory() -> None:
    """Stop glibc from returning large blocks to the system at once. Each update would fault their pages in again.

    If the user has set any of glibc's own variables, such as MALLOC_TRIM_THRESHOLD_, this changes nothing.
    """
    if platform.libc_ver()[0] != "glibc" or any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ):
        return
    mallopt = ctypes.CDLL(None).mallopt
    if mallopt(_MMAP_THRESHOLD, 1 << 29) or mallopt(_MMAP_THRESHOLD, 1 << 25):  # the limit of older versions
        mallopt(_TRIM_THRESHOLD, 1 << 30)


@contextmanager
def lasting_imports() -> Iterator[None]:
    """Keep the garbage collector away from the objects that the block makes, and from all earlier ones.

    The libraries make about 800,000 objects that last as long as the process. The collector would go through them many
    times during the imports, in each full collection afterwards, and at the exit.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        if "triton" in sys.modules:  # from a GPU build of torch; at the exit, it lists its frozen objects as leaks
            atexit.register(gc.unfreeze)
        if was_enabled:
            gc.enable()
