"""Flow matching (Lipman et al., 2023) on straight lines. It fits a distribution with several modes.

`velocity(state, x, t)` maps `[..., S]`, `[..., D]` and `[..., 1]` to `[..., D]`.
"""

from collections.abc import Callable

import torch
from torch import Tensor

Velocity = Callable[[Tensor, Tensor, Tensor], Tensor]


def flow_errors(velocity: Velocity, state: Tensor, sample: Tensor) -> Tensor:
    """(v(s, x_t, t) − (x₁ − x₀))², `[B, D]`, at a random point x_t of the line from noise x₀ to the `sample` x₁."""
    noise, time = torch.randn_like(sample), torch.rand_like(sample[:, :1])
    return (velocity(state, noise.lerp(sample, time), time) - (sample - noise)).square()


def follow_flow(velocity: Velocity, state: Tensor, noise: Tensor, steps: int) -> Tensor:
    """Take `noise` at t = 0 to a sample at t = 1, by Euler's method."""
    point = noise
    for step in range(steps):
        point = point + velocity(state, point, torch.full_like(noise[..., :1], step / steps)) / steps
    return point
