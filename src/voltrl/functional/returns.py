"""Discounted sums of rewards, and their spread."""

import torch
from torch import Tensor


def returns_to_go(reward: Tensor, last: Tensor, discount: float) -> Tensor:
    """G_t = r_t + γ·G_{t+1} for episodes laid back to back. `reward` is `[N]`; `last` marks each episode's last step.

    Each round doubles the number of rewards summed, so it takes log₂(longest episode) passes and no loop over steps.
    """
    total, weight = reward.double().clone(), discount * (~last).double()
    span = 1
    while span < len(total) and weight[:-span].any():
        total[:-span] += weight[:-span] * total[span:]
        weight[:-span] = weight[:-span] * weight[span:]
        span *= 2
    return total


def lambda_return(reward: Tensor, continuation: Tensor, next_value: Tensor, td_lambda: Tensor | float) -> Tensor:
    """R_t = r_t + c_t·[(1 − λ_t)·v_{t+1} + λ_t·R_{t+1}], and the last step bootstraps fully. All are `[T, ...]`.

    The `continuation` c includes the discount, and is 0 after a termination. λ is 0 at a time limit.
    """
    carried = continuation * td_lambda
    own = reward + (continuation - carried) * next_value
    returns = [next_value[-1]]
    for own_part, weight in zip(reversed(own.unbind()), reversed(carried.unbind()), strict=True):
        returns.append(own_part + weight * returns[-1])
    return torch.stack(returns[:0:-1])


def rollout_return(reward: Tensor, continuation: Tensor, next_value: Tensor, td_lambda: Tensor | float) -> Tensor:
    """`lambda_return` for a long rollout `[T, N]`, with the same bits. It has the limits of `running_sum`."""
    carried = continuation * td_lambda
    own = reward + (continuation - carried) * next_value
    return running_sum(own.flip(0), carried.flip(0), next_value[-1]).flip(0)


def running_sum(terms: Tensor, weights: Tensor, start: Tensor) -> Tensor:
    """x_t = terms_t + weights_t·x_{t−1}, from the `start` `[N]`. The others are `[T, N]`, and all have one type.

    On a CPU the loop runs in NumPy, whose calls cost a fraction of torch's. It passes no gradient.
    """
    result = terms.detach().clone()
    columns = (each.detach().squeeze(1) for each in (result, weights, start[None]))
    sums, factors, starts = (each.numpy() if each.is_cpu else each for each in columns)
    total = starts[0]  # for N = 1 these are scalars, which are quicker again
    for time, factor in enumerate(factors):
        sums[time] = total = sums[time] + factor * total
    return result


def n_step_return(reward: Tensor, terminated: Tensor, mask: Tensor, bootstrap: Tensor, discount: float) -> Tensor:
    """Σ_{k<m} γ^k·r_k + γ^m·bootstrap, where m counts the steps that `mask` keeps. A termination drops the bootstrap.

    `reward`, `terminated` and `mask` are `[B, n]`, with the kept steps first. `bootstrap` and the result are `[B]`.
    """
    mask = mask & (terminated.cumsum(1) == terminated)  # a recording may go on after a termination
    weights = discount ** torch.arange(reward.shape[1], device=reward.device)
    continues = ~(terminated & mask).any(1)
    return (weights * reward * mask).sum(1) + discount ** mask.sum(1) * continues * bootstrap


def outer_percentiles(values: Tensor) -> Tensor:
    """The 5th and 95th, `[2]`, as `quantile` gives them. That checks its arguments' values, which no graph can."""
    ordered = values.flatten().sort().values
    ranks = torch.linspace(0.05, 0.95, 2, device=values.device) * (len(ordered) - 1)
    below = ranks.long()
    return ordered[below].lerp(ordered[ranks.ceil().long()], (ranks - below).to(values.dtype))
