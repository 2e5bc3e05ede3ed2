"""A normaliser is a wrapper whose observations depend on those of earlier episodes. This file tests for that.

It tests copies of the wrapper, which stand on a stand-in. So it neither changes the wrapper nor touches the simulator.
"""

from copy import deepcopy
from typing import Any
from weakref import WeakKeyDictionary

import gymnasium
from gymnasium.utils.env_checker import data_equivalence

from voltrl.envs.generators import OwnGenerators
from voltrl.envs.state.layers import saves_itself

_ANSWERS: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()


def learns_from_observations(wrapper: Any) -> bool:
    """Whether this wrapper of the user's shows the same first observation differently after different episodes."""
    is_known = type(wrapper).__module__.partition(".")[0] in ("gymnasium", "voltrl")
    if is_known and type(wrapper).__name__ != "TransformObservation":  # which holds a function of the user's
        return False
    if wrapper not in _ANSWERS:
        try:
            first, same, other = (_shown_after(wrapper, history) for history in ((1, 2), (1, 2), (3, 4)))
            _ANSWERS[wrapper] = data_equivalence(first, same, True) and not data_equivalence(first, other, True)
        except Exception:  # it needs more of the simulator than its observations, or it cannot be copied
            _ANSWERS[wrapper] = False
    return _ANSWERS[wrapper]


class _StandIn(gymnasium.Env):
    """Observes the sample of its space that `draw` chooses."""

    def __init__(self, like: Any) -> None:
        for name in ("observation_space", "action_space", "single_observation_space", "num_envs"):
            setattr(self, name, deepcopy(getattr(like, name, None)))
        self.draw = 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.observation_space.seed(self.draw)
        return self.observation_space.sample(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        return self.observation_space.sample(), 0.0, False, False, {}


def _shown_after(wrapper: Any, history: tuple[int, ...]) -> Any:
    below = _StandIn(wrapper.env)
    copy, generators = deepcopy(wrapper, {id(wrapper.env): below}), OwnGenerators(always=True)

    def play() -> Any:
        for below.draw in history:
            copy.reset(seed=0)
            if saves_itself(wrapper):  # any other might pass its action on to real hardware
                copy.action_space.seed(0)
                copy.step(copy.action_space.sample())
        below.draw = 0
        return copy.reset(seed=0)[0]

    generators.seed(0)
    return generators.call(play)
