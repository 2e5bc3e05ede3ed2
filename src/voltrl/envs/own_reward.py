"""Outside training, a step's reward is the simulator's own, and an episode is the simulator's whole episode.

The reward is read where the simulator returns it, so nothing here needs to know which wrappers change it.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.wrappers import AtariPreprocessing, TimeLimit

from voltrl.envs.arrays import as_array, as_numbers
from voltrl.envs.gym_api import step_result
from voltrl.envs.infos import IS_SHAPED
from voltrl.envs.state.layers import layers_of
from voltrl.envs.state.statistics import require_no_normalizer
from voltrl.errors import require


class OwnReward(gymnasium.Wrapper):
    """Goes around all of the user's wrappers. The info has `IS_SHAPED` where they would have given another reward."""

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        self._simulator_at: int | None = None
        for layer in layers_of(env):
            if isinstance(layer, AtariPreprocessing):
                layer.terminal_on_life_loss = False

    @property
    def spec(self) -> Any:  # type: ignore[override]
        """A dataset records the wrappers that are in the spec, and this one is not a part of the task."""
        return self.env.spec

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        layers = layers_of(self.env)[::-1]  # a wrapper may swap its simulator at a reset
        watched = range(len(layers)) if self._simulator_at is None else [self._simulator_at]
        with ExitStack() as stack:
            calls = {at: stack.enter_context(recording(layers[at], "step", _reward_and_end)) for at in watched}
            observation, shaped, terminated, truncated, info = self.env.step(action)
        # The simulator is the innermost layer that follows Gymnasium's API. Those below have another one translated.
        at = next((at for at in watched if calls[at] and all(calls[at])), watched[0])
        if calls.get(0):  # watching one layer is quicker
            self._simulator_at = at
        simulator, steps = layers[at], list(filter(None, calls[at]))
        own, has_ended = sum(reward for reward, _, _ in steps), any(end for _, *flags in steps for end in flags)
        if abs(own - float(shaped)) > 1e-5 * abs(own):
            info = {**info, IS_SHAPED: True}
        if terminated and not (truncated or has_ended) and (start := self._next_life(simulator)) is not None:
            return start[0], own, False, False, {**info, **start[1]}
        return observation, own, terminated, truncated, info

    def _next_life(self, simulator: Any) -> tuple[Any, dict[str, Any]] | None:
        """A wrapper has ended the episode. If its reset leaves the simulator running, as after a lost life, play on."""

        def refuse(**_: Any) -> None:
            raise _NewEpisodeError

        clocks = [(layer, layer._elapsed_steps) for layer in layers_of(self.env) if isinstance(layer, TimeLimit)]
        with suppress(_NewEpisodeError), _instead_of(simulator, "reset", refuse):
            start = self.env.reset()
            for layer, elapsed in clocks:
                layer._elapsed_steps = elapsed
            return start
        return None


class OwnRewards(VectorWrapper):
    """Does the same for a vector environment, and for the wrappers inside its copies."""

    def __init__(self, env: VectorEnv, name: str) -> None:
        super().__init__(env)
        self._name, self._simulator = name, layers_of(env)[-1]
        self._is_bare = all(type(layer).__module__.startswith("voltrl.") for layer in layers_of(env)[:-1])
        _require_true_scores(self._simulator, name)
        if isinstance(self._simulator, SyncVectorEnv):
            require_no_normalizer(self._simulator.envs[0], name)
            self._simulator.envs = list(map(OwnReward, self._simulator.envs))
        elif isinstance(self._simulator, AsyncVectorEnv):
            _restart_with_own_rewards(self._simulator, name)

    def step(self, actions: Any) -> Any:
        if self._is_bare:
            return self.env.step(actions)
        with recording(self._simulator, "step", lambda result: self._column(result[1])) as rewards:
            observation, shaped, terminated, truncated, info = step_result(self._name, self.env.step(actions))
        own = np.sum(rewards, axis=0) if rewards else self._column(shaped)
        if not np.allclose(own, self._column(shaped), atol=0):
            info = {**info, IS_SHAPED: np.ones(self.num_envs, bool)}
        return observation, own, terminated, truncated, info

    def _column(self, rewards: Any) -> np.ndarray:
        """This is a copy, because Gymnasium's wrappers change the rewards in place."""
        return as_array(self._name, "reward", rewards, (self.num_envs,)).astype(np.float64)


@contextmanager
def recording(owner: Any, name: str, keep: Callable[[Any], Any]) -> Iterator[list[Any]]:
    """Yield a list that gets `keep(result)` for each call of this method.

    A wrapper around `owner` would not do, because the wrappers above it may use its attributes.
    """
    method, kept = getattr(owner, name), list[Any]()

    def call(*arguments: Any, **options: Any) -> Any:
        earlier, result = len(kept), method(*arguments, **options)
        kept[earlier:] = [keep(result)]  # what the method got from calling itself is a part of its result
        return result

    with _instead_of(owner, name, call):
        yield kept


@contextmanager
def _instead_of(owner: Any, name: str, function: Callable[..., Any]) -> Iterator[None]:
    attributes = vars(owner)
    earlier, attributes[name] = attributes.get(name), function
    try:
        yield
    finally:
        del attributes[name]
        if earlier is not None:
            attributes[name] = earlier


class _NewEpisodeError(Exception):
    pass


def _reward_and_end(result: Any) -> tuple[float, Any, Any] | None:
    """Return None unless this is the result of a step in Gymnasium's API, whose reward is one number."""
    reward = as_numbers(result[1]) if isinstance(result, tuple | list) and len(result) == 5 else None
    return None if reward is None or reward.size != 1 else (float(reward.item()), result[2], result[3])


def _restart_with_own_rewards(env: AsyncVectorEnv, name: str) -> None:
    """Its copies live in other processes, so they are built again."""
    with closing(env.env_fns[0]()) as copy:
        require_no_normalizer(copy, name)
    arguments = {key: getattr(env, key) for key in inspect.signature(AsyncVectorEnv).parameters}
    arguments["env_fns"] = [partial(_own_copy, make) for make in env.env_fns]
    env.close()
    env.closed = False
    AsyncVectorEnv.__init__(env, **arguments)


def _own_copy(make: Callable[[], gymnasium.Env]) -> gymnasium.Env:
    return OwnReward(make())


def _require_true_scores(simulator: Any, name: str) -> None:
    """ALE's vector environment clips rewards and ends lives in C++, by options that are fixed by now."""
    if not type(simulator).__module__.startswith("ale_py."):
        return
    options = simulator.spec.kwargs if simulator.spec else {}
    require(
        not (options.get("reward_clipping", True) or options.get("episodic_life")),
        f"{name} clips its rewards or ends an episode with each life, so evaluation cannot see the game's score.\n"
        "Use atari/NAME or envpool/NAME, which do so only in training. Or give make_vec reward_clipping=False.",
    )
