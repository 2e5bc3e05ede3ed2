"""Dreamer learns from a dataset alone."""

import numpy as np
import torch

from voltrl.algorithms.dreamer import DreamerOfflineDataModule
from voltrl.algorithms.dreamer.prediction import dataset_clips

from layouts import npz
from support import metrics, train


def counting(episodes=2):
    """Episodes of three steps, whose observations count on through the final ones."""
    seen = np.float32([4 * episode + step for episode in range(episodes) for step in range(3)])
    steps = {"obs": seen[:, None], "next_obs": seen[:, None] + 1, "actions": (seen[:, None] + 1) / 10}
    return steps | {"rewards": seen + 1, "terminals": seen == 2, "timeouts": (seen % 4 == 2) & (seen != 2)}


def test_a_window_goes_on_into_the_next_episode():
    data = DreamerOfflineDataModule(counting(), None, length=6, action_bounds=[-1, 1])
    batch = data.sampler().sample(50)
    seen = batch["next", "observation"][..., 0]
    assert (seen.diff() % 8 == 1).all()
    assert torch.equal(batch["mask"], seen % 4 != 0)
    assert torch.equal(batch["next", "reward"][..., 0], seen * batch["mask"])
    assert torch.allclose(batch["action"][..., 0], seen * batch["mask"] / 10, atol=1e-6)
    assert torch.equal(batch["next", "terminated"][..., 0], seen == 3)


def test_a_clip_has_the_actions_that_led_to_its_observations():
    data = DreamerOfflineDataModule(counting(), None, action_bounds=[-1, 1])
    observations, actions = dataset_clips(data.episodes, data.spec, 25, 6, torch.device("cpu"))
    assert observations.flatten().tolist() == (10 * actions).round().flatten().tolist() == [0, 1, 2]


def test_it_shows_its_predictions_with_no_simulator():
    arrays = counting(10)
    images = {key: np.full((30, 16, 16, 3), 200, np.uint8) for key in ("obs/camera", "next_obs/camera")}
    arrays |= images | {f"{key}/count": arrays.pop(key) for key in ("obs", "next_obs")}
    folder = train("run", "experiment=dreamer_offline", f"data.dataset={npz('log.npz', arrays)}", "trainer.max_steps=1")
    assert {"val/reconstruction_loss", "dream/vector_open_loop_error"} <= metrics(folder)[-1].keys()
    names = {"dream-00000001.png", "dream-00000001.mp4", "dream-00000001-vector.png"}
    assert names <= {file.name for file in (folder / "media").iterdir()}
