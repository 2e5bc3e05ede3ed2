"""These functions test the world model on an episode that it has not seen. Clips have time first: `[T, clips, ...]`."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from voltrl.algorithms.dreamer.world_model import State, WorldModel
from voltrl.core import Policy, Spec, Tree, map_tree
from voltrl.data import Collector, Episodes
from voltrl.envs import BatchedEnv


class Prediction(NamedTuple):
    """Three versions of the same observations: images in [0, 1], or vectors in the environment's units.

    `open_loop` equals the reconstruction for the first `context` rows. After those, it is predicted from actions alone.
    """

    truth: Tensor
    reconstruction: Tensor
    open_loop: Tensor
    context: int

    def errors(self) -> dict[str, float]:
        """Return the mean squared errors over the rows after the context, and over the `last` row alone.

        Two baselines need no model. `repeat` repeats the last row of the context. `constant` is the one observation
        with the least error over all of these rows, which is their mean.
        """
        future = self.truth[self.context :]
        guesses = {"open_loop": self.open_loop[self.context :], "repeat": self.truth[self.context - 1]}
        errors = {"reconstruction_error": (self.reconstruction[self.context :] - future).square()}
        errors["constant_error"] = (future.mean((0, 1)) - future).square()
        for name, guess in guesses.items():
            errors[f"{name}_error"] = (guess - future).square()
            errors[f"{name}_error_last"] = errors[f"{name}_error"][-1]
        return {name: error.mean().item() for name, error in errors.items()}


def record_clips(
    policy: Policy, envs: BatchedEnv, seed: int, length: int, clips: int, before_step: Callable[[], None] | None = None
) -> tuple[Tree, Tensor]:
    """Play an episode, and return its observations and the actions that led to them.

    Both are cut into at most `clips` clips of `length` rows.
    """
    envs.rewind()
    played = Collector(policy, envs, explore=False).play([seed], None, length * clips - 1, before_step)
    steps = [transition for _, transition in played]
    length = min(length, len(steps) + 1)
    clips = (len(steps) + 1) // length

    def cut(*rows: np.ndarray) -> Tensor:
        whole = torch.from_numpy(np.concatenate(rows[: clips * length])).to(policy.device)
        return whole.unflatten(0, (clips, length)).transpose(0, 1)

    observations = map_tree(cut, steps[0].observation, *(step.next_observation for step in steps))
    return observations, cut(np.zeros_like(steps[0].action), *(step.action for step in steps))


def dataset_clips(episodes: Episodes, spec: Spec, length: int, clips: int, device: torch.device) -> tuple[Tree, Tensor]:
    """Return the same for the first of the longest episodes of a dataset."""
    longest = int(episodes.lengths.argmax())
    first, rows = int(episodes.first_steps[longest]), int(episodes.lengths[longest])
    length = min(length, rows)
    clips = min(clips, rows // length)
    steps = episodes.take(("observations", "actions"), slice(first, first + clips * length))
    actions = spec.action.encode(steps["actions"])

    def cut(values: np.ndarray) -> Tensor:
        return torch.tensor(values, device=device).unflatten(0, (clips, length)).transpose(0, 1)

    observations = map_tree(cut, episodes.encode_observations(spec, steps["observations"]))
    return observations, cut(np.concatenate([np.zeros_like(actions[:1]), actions[:-1]]))


@torch.no_grad()
def predict(model: WorldModel, observations: Tree, actions: Tensor, context: int) -> dict[str, Prediction]:
    """Return a `Prediction` under `image` and under `vector`, if the task has that kind of observation.

    The clips follow each other in one episode. The filter runs through them all, because a model that is trained with a
    replay context never learns to start in mid-episode.
    """
    rssm, arrays, (length, clips) = model.rssm, model.inputs(observations), actions.shape[:2]
    in_order = [x.transpose(0, 1).flatten(0, 1)[:, None] for x in (actions, model.encoder(arrays))]
    is_first = torch.arange(clips * length, device=actions.device)[:, None] == 0
    whole, _ = rssm.observe(rssm.initial(1), in_order[0], in_order[1], is_first)
    filtered = whole.map(lambda part: part.view(clips, length, part.shape[-1]).transpose(0, 1))
    states = [State(filtered.h[context - 1], filtered.z[context - 1])]
    for action in actions[context:]:
        states.append(rssm.predict(states[-1], action))
    open_loop = torch.cat([filtered.features[:context], State.stack(states[1:]).features])
    versions = [arrays, *(model.decoder.means(features) for features in (filtered.features, open_loop))]
    truth, reconstruction, dreamed = ({k: v.cpu() for k, v in model.inputs.shown(each).items()} for each in versions)
    return {kind: Prediction(truth[kind], reconstruction[kind], dreamed[kind], context) for kind in truth}
