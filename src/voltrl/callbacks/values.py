"""`ValueStatistics` holds a critic against real returns, and counts its dormant units."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import itemgetter
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch
from tensordict import TensorDict
from torch import Tensor
from torch.overrides import TorchFunctionMode

from voltrl.callbacks.evaluation import Evaluation
from voltrl.core import Algorithm
from voltrl.errors import require
from voltrl.evaluation.playing import EpisodeResult
from voltrl.system.tree import Tree, map_tree
from voltrl.training.loop import data_of, log_metrics

DORMANT_BELOW = 0.025
"""A unit is dormant if its mean activity is at most this share of its layer's (Sokar et al., 2023)."""

_SHAPING_OPTIONS = ("clip_rewards", "terminal_on_life_loss", "reward_clip", "episodic_life")  # Atari's and EnvPool's
_ACTIVATIONS = {"relu", "relu_", "leaky_relu", "elu", "gelu", "silu", "mish"}
_MOST_STATES = 251


class ValueStatistics(pl.Callback):
    """Compares the critic's first estimate in an episode with the return that followed, and counts its dormant units.

    It uses the episodes that `Evaluation` played on the training task. It logs the means under `value/`, and adds them
    to the evaluation's result. If wrappers shape the reward, the critic predicts another return, so it logs no bias.
    """

    only_observes = True

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        require(
            type(pl_module).critic_value is not Algorithm.critic_value,
            f"ValueStatistics needs a critic, and {type(pl_module).__name__} has no method critic_value. "
            "Write one, or leave the callback out.",
        )
        self._evaluation = Evaluation.before(self, trainer, "values")
        self._evaluation.keeps_samples = True
        self._evaluation.keeps_steps |= not pl_module.sees_reward

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: Any) -> None:
        if self._evaluation.played:
            self._evaluation.latest["value"] = statistics = self.measure(trainer, pl_module)
            log_metrics(trainer, {f"value/{name}": number for name, number in statistics.items()})

    def measure(self, trainer: pl.Trainer, model: Any) -> dict[str, float]:
        episodes, data = sorted(self._evaluation.played), data_of(trainer)
        with _evaluating(model):
            statistics = value_statistics(model, episodes, data.changed_rewards) | dormancy(model, episodes)
        options = data.env.kwargs if data.env else {}
        if self._evaluation.latest.get("reward_is_shaped") or any(map(options.get, _SHAPING_OPTIONS)):
            return {name: number for name, number in statistics.items() if not name.startswith(("scaled_", "bias"))}
        return statistics


def value_statistics(
    model: Algorithm, episodes: list[EpisodeResult], changed: Callable[[Tensor], Tensor] = lambda rewards: rewards
) -> dict[str, float]:
    """Return means over the episodes. Scaled rewards are in the critic's units. The first reward is not discounted.

    A critic predicts past a time limit. So in the bias, its last estimate stands for the rest of an episode that was
    cut short.
    """
    first, last = (model.critic_value(_steps(model, episodes, [place])).tolist() for place in (0, -1))
    rows = []
    for episode, estimate, rest in zip(episodes, first, last, strict=True):
        raw = torch.tensor(episode.rewards, dtype=torch.float64)
        seen = {} if episode.actions is None else {"observation": episode.observations, "action": episode.actions}
        steps = TensorDict({"reward": changed(raw).float(), **seen}, [len(raw)], model.device)
        weights = model.critic_discount(episode.number % model.spec.task_count) ** torch.arange(len(raw)).double()
        rows.append([estimate, raw.sum(), raw @ weights])
        if (scaled := model.critic_rewards(steps)) is not None:
            scaled, end = scaled.cpu().double(), int(episode.samples["step_count"][-1])
            whole = scaled @ weights if episode.terminated else scaled[:end] @ weights[:end] + weights[end] * rest
            rows[-1] += [scaled.sum(), scaled @ weights, estimate - whole]
    names = ("initial_estimate", "return", "discounted_return", "scaled_return", "scaled_discounted_return", "bias")
    return dict(zip(names, torch.tensor(rows, dtype=torch.float64).mean(0).tolist(), strict=False))


def dormancy(model: Algorithm, episodes: list[EpisodeResult]) -> dict[str, float]:
    """Return the share of dormant units in the dense layers that a value passes through, if there are any."""
    steps = _steps(model, episodes, slice(None))
    steps = steps[torch.linspace(0, len(steps) - 1, min(len(steps), _MOST_STATES)).long()]
    with _Activities(len(steps)) as seen:
        model.critic_value(steps)
    flags = [(layer <= DORMANT_BELOW * layer.mean(-1, keepdim=True)).flatten() for layer in seen.layers]
    return {"dormant": torch.cat(flags).float().mean().item()} if flags else {}


class _Activities(TorchFunctionMode):
    """Notes each activation's mean size over the states. It watches functions, as many layers are no modules."""

    def __init__(self, states: int) -> None:
        super().__init__()
        self.states, self.layers = states, list[Tensor]()

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **kwargs or {})
        is_activation = func is torch.tanh or getattr(func, "__name__", "") in _ACTIVATIONS  # `x.tanh()` squashes
        if is_activation and output.ndim <= 3 and self.states in output.shape[:-1]:
            self.layers.append(output.abs().mean(output.shape.index(self.states)))
        return output


def _steps(model: Algorithm, episodes: list[EpisodeResult], rows: list[int] | slice) -> TensorDict:
    """Join these rows of each episode's samples, in the form that `Algorithm.critic_value` describes."""
    parts: list[Tree] = [map_tree(itemgetter(rows), episode.samples) for episode in episodes]
    for episode, part in zip(episodes, parts, strict=True) if model.spec.tasks else ():
        part["task"] = np.full(len(part["action"]), episode.number % model.spec.task_count)
    whole = map_tree(lambda *columns: np.concatenate(columns), *parts)
    steps = TensorDict(whole, [len(whole["action"])], model.device)
    if getattr(model, "chunk", 1) > 1:
        actions = steps["next", "state", "queue"].roll(1, 1)
        steps["chunk"] = {"action": actions, "mask": actions.new_ones(actions.shape[:2], dtype=torch.bool)}
    return steps


@contextmanager
def _evaluating(model: Algorithm) -> Iterator[None]:
    """Turn dropout and random shifts off. `model.train()` would turn them on in frozen networks too."""
    training = [module for module in model.modules() if module.training]
    for module in training:
        module.training = False
    try:
        with torch.no_grad():
            yield
    finally:
        for module in training:
            module.training = True
