"""This module checks that a dataset was recorded with its environment's action repeat, and its kind of rewards."""

from collections.abc import Sequence

import numpy as np

from voltrl.core.env_config import EnvConfig, EnvFromPython
from voltrl.core.spec import Spec
from voltrl.datasets.episodes import Episodes, chunks
from voltrl.datasets.settings import Reading
from voltrl.envs.suites.defaults import action_repeat

_USUAL_REPEATS = range(1, 9)
_FEW_REWARDS, _MANY_REWARDS = 3, 10  # distinct values, of sparse and of dense rewards
_ENOUGH_STEPS = 200


def check_action_repeat(
    episodes: Episodes, recorded_in: Sequence[EnvConfig], env: EnvConfig, spec: Spec, reading: Reading
) -> Episodes:
    """Compare the repeat that the files declare with that of `env`. Without one, the episodes' lengths may show it."""
    if spec.tasks or isinstance(env, EnvFromPython):
        return episodes
    ours, limit = action_repeat(env), spec.episode_length
    if others := sorted({action_repeat(each) for each in recorded_in} - {ours}):
        return episodes.asking(
            f"It was recorded with an action repeat of {others[0]}, and {env.id} has {ours}. "
            f"Set env.action_repeat={others[0]}."
        )
    cut = episodes.lengths[~episodes.terminated]
    if recorded_in or reading.episode_length or env.max_episode_steps or not limit or not len(cut):
        return episodes
    length = int(cut.max())
    theirs, rest = divmod(limit * ours, length)
    if rest or theirs == ours or theirs not in _USUAL_REPEATS:
        return episodes
    doubt = (
        f"Its episodes end after {length:,} actions, and the environment's after {limit:,}. If it was recorded with "
        f"another action repeat, set env.action_repeat={theirs}. If it had another time limit, set "
        f"data.episode_length={length}."
    )
    # Where actions are not usually repeated, shorter episodes are just as likely.
    return episodes.asking(doubt) if max(ours, action_repeat(EnvConfig(env.id))) > 1 else episodes.noting(doubt)


class RewardComparison:
    """Compares a dataset's rewards with the first ones that its environment gives in training."""

    def __init__(self, episodes: Episodes, env: EnvConfig | None) -> None:
        self._data, self._seen = episodes.rewards, np.empty(0, np.float32)
        wrappers = [str(each["entry_point"]).rpartition(":")[2] for each in (env and env.wrappers) or ()]
        self._shapers = [name for name in wrappers if "Reward" in name]

    @property
    def is_over(self) -> bool:
        return len(self._seen) >= _ENOUGH_STEPS

    def add(self, rewards: np.ndarray) -> str | None:
        """Return how the two differ, once it is clear that they do."""
        was_dense = len(np.unique(self._seen)) >= _MANY_REWARDS
        self._seen = np.append(self._seen, rewards.astype(np.float32))
        given = np.unique(self._seen)
        if self._shapers and len(self._seen) == len(rewards):
            return f"{self._shapers[0]} changes the environment's rewards, and not the data's."
        if len(given) >= _MANY_REWARDS and not was_dense and (few := self._few_values()):
            return f"Its rewards are only {few}, and the environment's vary from {given[0]:.3g} to {given[-1]:.3g}."
        if self.is_over and len(given) <= _FEW_REWARDS and not self._has_any(given):
            return f"The environment's first rewards are only {_listed(given)}, which the data never has."
        return None

    def _few_values(self) -> str | None:
        values = np.empty(0, np.float32)
        for rows in chunks(self._data):
            if len(values := np.union1d(values, rows)) > _FEW_REWARDS:
                return None
        return _listed(values)

    def _has_any(self, values: np.ndarray) -> bool:
        return any(np.isclose(rows, value, atol=1e-6).any() for rows in chunks(self._data) for value in values)


def _listed(values: np.ndarray) -> str:
    return " and ".join(f"{value:g}" for value in values)
