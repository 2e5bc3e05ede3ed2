"""These functions look inside a trained model, for the claims that a return alone does not settle."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from voltrl import load_model
from voltrl.algorithms.dreamer.prediction import predict, record_clips
from voltrl.checkpoint.format import read_content
from voltrl.core import EnvConfig
from voltrl.core.seeding import seed_generators
from voltrl.envs import make_envs
from voltrl.evaluation import evaluate
from voltrl.evaluation.result import splits_of


def trained_on(checkpoint: Path) -> EnvConfig:
    return EnvConfig(**read_content(checkpoint)["run"]["env"])


def pole_error(checkpoint: Path, seed: int, episodes: int = 50, context: int = 5, horizon: int = 5) -> float:
    """Return Dreamer's open-loop error on Pendulum's pole, as a share of the least error of a decoder blind to it.

    The pole is the only coloured thing in the image, so red less blue shows it alone. Without the pole's angle, the
    best guess is the mean image. The clips are from the start of each episode, while the pole still swings.
    """
    model: Any = load_model(checkpoint)
    seed_generators(seed, "pole")
    with make_envs(trained_on(checkpoint)) as envs:
        clips = [record_clips(model.policy(), envs, seed + n, context + horizon, 1) for n in range(episodes)]
    images = [predict(model.model, *clip, context)["image"] for clip in clips]
    truth, dreamed = (
        torch.cat([getattr(each, kind)[context:, 0] for each in images]) for kind in ("truth", "open_loop")
    )
    truth, dreamed = (frames[:, 0] - frames[:, 2] for frames in (truth, dreamed))
    return float((dreamed - truth).square().mean() / truth.var(0, correction=0).mean())


def value_error_gap(checkpoint: Path, seed: int, episodes: int = 300) -> float:
    """Return the critic's mean squared error on unseen levels, less that on the training levels."""
    model = load_model(checkpoint)
    unseen, training = (value_error(model, env, episodes, seed) for env in splits_of(trained_on(checkpoint)))
    return unseen - training


@torch.no_grad()
def value_error(model: Any, env: EnvConfig, episodes: int, seed: int) -> float:
    """Compare V(s) with the discounted return that followed, in the critic's units, at every step of these episodes."""
    errors = []
    with make_envs(env, 50, can_resume=False) as envs:
        for episode in evaluate(model.policy(), envs, episodes, seed, keep_steps=True):
            rewards = model.scale_rewards(torch.tensor(episode.rewards)).numpy()
            returns = [
                rewards[step:] @ model.discount ** np.arange(len(rewards) - step) for step in range(len(rewards))
            ]
            errors.append(model.value(torch.from_numpy(episode.observations)).numpy() - returns)
    return float(np.square(np.concatenate(errors)).mean())
