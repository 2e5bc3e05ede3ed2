"""Learning-rate factors."""

import math


def warmup_cosine(update: int, total: int, warmup_fraction: float = 0.1) -> float:
    """Rises in a line from 0 to 1 over the warm-up, then falls as a half cosine to 0 at `total`, and stays there."""
    warmup = math.floor(warmup_fraction * total)
    if update < warmup:
        return update / warmup
    progress = min((update - warmup) / max(total - warmup, 1), 1)
    return (1 + math.cos(math.pi * progress)) / 2
