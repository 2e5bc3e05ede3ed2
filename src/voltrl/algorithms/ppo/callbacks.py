"""The `ValueStatistics` callback measures the critic."""

from typing import Annotated, Any

import numpy as np
import pytorch_lightning as pl
import torch
from tensordict import TensorDict
from torch import Tensor

from voltrl.algorithms.ppo.module import PolicyGradient
from voltrl.callbacks import Evaluation
from voltrl.core.seeding import derive_seed
from voltrl.evaluation.playing import EpisodeResult
from voltrl.limits import AtLeast
from voltrl.system import distributed
from voltrl.system.arguments import check_arguments
from voltrl.system.tree import map_tree
from voltrl.training.loop import data_of, log_metrics

_SHAPING_OPTIONS = ("clip_rewards", "terminal_on_life_loss", "reward_clip", "episodic_life")  # Atari's and EnvPool's


class ValueStatistics(pl.Callback):
    """Compares the critic's first estimate in an episode with the return that followed.

    It uses the episodes that `Evaluation` played on the training task. It logs the means under `value/`, and adds them
    to the evaluation's result. If training shapes the reward, the critic predicts another return, so it logs no bias.

    Args:
        stiffness_states: Also measures stiffness, on this many states of the latest rollout on each rank.
    """

    def __init__(self, stiffness_states: Annotated[int, AtLeast(2)] | None = None) -> None:
        check_arguments(self)
        self.stiffness_states = stiffness_states

    def setup(self, trainer: Any, pl_module: pl.LightningModule, stage: str) -> None:
        self._evaluation = Evaluation.before(self, trainer, "values")

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: Any) -> None:
        statistics, data = value_statistics(pl_module, self._evaluation.played), data_of(trainer)
        options = data.env.kwargs if data.env else {}
        if self._evaluation.latest.get("reward_is_shaped") or any(map(options.get, _SHAPING_OPTIONS)):
            statistics = {name: statistics[name] for name in ("initial_estimate", "return", "discounted_return")}
        if self.stiffness_states is not None:
            generator = np.random.default_rng(derive_seed(data.seed, "stiffness", distributed.rank()))
            steps = data.sample(self.stiffness_states, generator).to(pl_module.device)  # type: ignore[attr-defined]
            statistics["stiffness"] = float(np.mean(distributed.gather(stiffness(pl_module, steps))))
        self._evaluation.latest["value"] = statistics
        log_metrics(trainer, {f"value/{name}": number for name, number in statistics.items()})


@torch.no_grad()
def value_statistics(model: PolicyGradient, episodes: list[EpisodeResult]) -> dict[str, float]:
    """Return means over the episodes. Scaled rewards are in the critic's units. The first reward is not discounted."""

    def stack(*arrays: np.ndarray) -> Tensor:
        return torch.as_tensor(np.stack(arrays), device=model.device)

    rewards = [torch.tensor(episode.rewards, dtype=torch.float64, device=model.device) for episode in episodes]
    raw = torch.nn.utils.rnn.pad_sequence(rewards, batch_first=True)
    weights = model.discount ** torch.arange(raw.shape[1], dtype=torch.float64, device=model.device)
    scaled = model.scale_rewards(raw)
    estimate = model.value(map_tree(stack, *(episode.first_observation for episode in episodes)))
    statistics = {
        "initial_estimate": estimate,
        "return": raw.sum(1),
        "discounted_return": raw @ weights,
        "scaled_return": scaled.sum(1),
        "scaled_discounted_return": scaled @ weights,
        "bias": estimate - scaled @ weights,
    }
    return {name: values.mean().item() for name, values in statistics.items()}


@torch.enable_grad()
def stiffness(model: PolicyGradient, steps: TensorDict) -> float:
    """Return the mean cosine between the gradients of ½(V − R)² at pairs of states. Low values suggest memorising."""
    parameters, total, squares = (
        [p for p in model.parameters() if p.requires_grad],
        torch.zeros((), device=model.device),
        0.0,
    )
    for step in steps.split(1):
        memory = [step["memory"]] if model.network.memory_size else []
        loss = (model.value(step["observation"], *memory) - step["target"]).square().sum() / 2
        gradients = torch.autograd.grad(loss, parameters, allow_unused=True)
        direction = torch.nn.functional.normalize(torch.cat([g.flatten() for g in gradients if g is not None]), dim=0)
        total, squares = total + direction, squares + direction.square().sum().item()
    return (total.square().sum().item() - squares) / max(1, len(steps) * (len(steps) - 1))
