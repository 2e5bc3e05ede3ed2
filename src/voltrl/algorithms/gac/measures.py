"""What `Imitation` reports. `episodes` are by who played them: `learner`, `random` and, if known, `expert`."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from voltrl.algorithms.gac.module import GAC
from voltrl.callbacks import save_figure
from voltrl.core import Policy, Spec, Tree, derive_seed, map_tree, on_host
from voltrl.data import Episodes
from voltrl.evaluation import EpisodeResult

_PAIRS = 1024


class Steps(NamedTuple):
    """One episode, in our units. `rewards` are the true ones."""

    observations: Tree
    actions: np.ndarray
    rewards: np.ndarray

    @classmethod
    def of(cls, result: EpisodeResult) -> Steps:
        return cls(result.observations, np.asarray(result.actions), np.array(result.rewards))

    @classmethod
    def recorded(cls, episode: Episodes, spec: Spec) -> Steps:
        observations = episode.encode_observations(spec, episode.observations)
        return cls(observations, spec.action.encode(episode.actions), episode.rewards.astype(np.float64))

    def pairs(self, model: GAC) -> tuple[Tensor, Tensor]:
        observations, actions = map_tree(
            lambda a: torch.tensor(a, device=model.device), {0: self[0], 1: self[1]}
        ).values()
        return model.encoder(observations), actions


@torch.no_grad()
def learned_rewards(model: GAC, steps: Steps) -> np.ndarray:
    """r_θ(s, a) for each step, on the state that the action was taken from."""
    return model.reward(*steps.pairs(model))[:, 0].double().cpu().numpy()


def summary(episodes: dict[str, list[Steps]], learned: dict[str, list[np.ndarray]]) -> dict[str, float]:
    """Both returns of each player, and Pearson's correlation of the two rewards over the steps of all of them.

    Demonstrations whose rewards are all zero were recorded without any, and count only for the learned return.
    """
    figures = {f"{who}_learned_return": float(np.mean([*map(np.sum, rewards)])) for who, rewards in learned.items()}
    known = [who for who in episodes if who != "expert" or any(steps.rewards.any() for steps in episodes[who])]
    figures |= {f"{who}_return": float(np.mean([steps.rewards.sum() for steps in episodes[who]])) for who in known}
    true = np.concatenate([steps.rewards for who in known for steps in episodes[who]])
    ours = np.concatenate([rewards for who in known for rewards in learned[who]])
    if np.ptp(true) and np.ptp(ours):
        figures["reward_correlation"] = float(np.corrcoef(true, ours)[0, 1])
    return figures


@torch.no_grad()
def diagnostics(model: GAC, episodes: dict[str, list[Steps]], seed: int) -> dict[str, float]:
    """Mean r_θ and Q₁ on the expert's pairs, on its states with random actions, and on a random policy's pairs."""
    generator = np.random.default_rng(derive_seed(seed, "diagnostics"))

    def draw(who: str) -> list[Tensor]:
        states, actions = map(torch.cat, zip(*(steps.pairs(model) for steps in episodes[who]), strict=True))
        rows = torch.as_tensor(generator.integers(len(states), size=_PAIRS), device=model.device)
        return [states[rows], actions[rows]]

    pairs = {"random": draw("random")}
    if "expert" in episodes:
        pairs["expert"] = draw("expert")
        pairs["expert_states_random_actions"] = [pairs["expert"][0], pairs["random"][1]]
    figures = {f"reward_on_{name}": model.reward(*pair).mean().item() for name, pair in pairs.items()}
    figures |= {f"q_on_{name}": model.critic(*pair)[0].mean().item() for name, pair in pairs.items()}
    return figures | {"reward_weight_norm": sum(w.square().sum().item() for w in model.reward.theta().values())}


def action_error(policy: Policy, episodes: list[Steps]) -> float:
    """The mean square of the policy's actions minus the episodes'. It sees each episode in order, for its memory."""
    lengths = np.array([len(steps.actions) for steps in episodes])
    starts, errors = np.cumsum(lengths) - lengths, []
    observations = map_tree(lambda *arrays: np.concatenate(arrays), *(steps.observations for steps in episodes))
    actions, state = np.concatenate([steps.actions for steps in episodes]), policy.initial_state(len(episodes))
    for step in range(lengths.max()):
        rows = starts + np.minimum(step, lengths - 1)
        observation = map_tree(lambda array, rows=rows: array[rows], observations)
        output, state = policy.act_batch(observation, np.full(len(rows), step == 0), state, explore=False)
        errors.append((on_host(output["action"]).numpy() - actions[rows])[step < lengths])
    return float(np.square(np.concatenate(errors), dtype=np.float64).mean())


def draw_rewards(path: Path, episodes: dict[str, list[Steps]], learned: dict[str, list[np.ndarray]]) -> None:
    """The learned reward above the true one, along each player's first episode."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 4.2), dpi=100)
    above, below = figure.subplots(
        2, sharex=True, gridspec_kw={"left": 0.13, "right": 0.97, "top": 0.92, "hspace": 0.1}
    )
    for who, played in episodes.items():
        color = {"learner": "C0", "expert": "C1", "random": "0.7"}[who]
        above.plot(learned[who][0], color=color, label=who, zorder=who != "random")
        below.plot(played[0].rewards, color=color, zorder=who != "random")
    above.set(ylabel="learned reward")
    below.set(ylabel="true reward", xlabel="step")
    figure.legend(loc="upper center", ncols=3, frameon=False)
    save_figure(figure, path)
