"""A critic that learns through these functions follows `data.n_step` and `data.prioritized`.

```python
def training_step(self, batch):
    error = self.critic(...) - td_target(batch, next_value, self.discount)
    self.optimize("critic", td_mean(batch, error.square(), error))
    return td_errors(batch)
```
"""

from collections.abc import Callable

import torch
from tensordict import TensorDict
from torch import Tensor


def td_target(
    batch: TensorDict, next_value: Tensor, discount: float, reshape: Callable[[Tensor], Tensor] = lambda reward: reward
) -> Tensor:
    """r + γ(1 − terminated)·V′, `[B, 1]`. Over n steps, it is Σ_k γᵏ·r_k + γⁿ(1 − terminated)·V′.

    `reshape` changes each reward first, for example by scaling or clipping it.
    """
    outcome = batch["next"]
    if "rewards" not in outcome:
        return reshape(outcome["reward"]) + discount * ~outcome["terminated"] * next_value
    rewards, steps = reshape(outcome["rewards"]), outcome["steps"]
    delay = torch.arange(rewards.shape[-1], device=rewards.device)
    total = (discount**delay * (delay < steps) * rewards).sum(-1, keepdim=True)
    return total + discount**steps * ~outcome["terminated"] * next_value


def td_mean(batch: TensorDict, losses: Tensor, errors: Tensor) -> Tensor:
    """Average the `losses`. A prioritised batch weighs them by importance, and keeps the size of the `errors`.

    Both are `[B, 1]`, or `[critics, B, 1]` for several critics. A chunk that was cut short has no target, and counts
    as 0.
    """
    if "chunk" in batch:
        losses = losses * batch["chunk", "mask"][:, -1:]
    if "importance" not in batch:
        return losses.mean()
    batch["td_error"] = errors.detach().abs().reshape(-1, len(batch), 1).mean(0)
    return (batch["importance"] * losses.reshape(-1, len(batch), 1)).mean()


def td_errors(batch: TensorDict) -> dict[str, Tensor] | None:
    """`training_step` returns this, and a prioritised replay takes its new priorities from it."""
    return {"td_error": batch["td_error"]} if "td_error" in batch else None
