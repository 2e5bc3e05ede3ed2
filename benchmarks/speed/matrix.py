"""Large float32 matrix products, from each library that we have. Which one is the fastest depends on the processor."""

import numpy as np
import torch

from speed.laps import Laps


def product(laps: Laps, library: str, size: str) -> None:
    first, second, result = torch.randn(3, int(size), int(size), device=laps.device)
    if library == "NumPy":
        laps.repeat(lambda: np.matmul(first.numpy(), second.numpy(), out=result.numpy()))
    elif library == "oneDNN" and torch.backends.mkldnn.is_available():
        laps.repeat(lambda: torch.ops.mkldnn._linear_pointwise(first, second, None, "none", [], ""))
    else:
        laps.repeat(lambda: torch.mm(first, second, out=result))
