"""`LockstepEnvs` runs a Gymnasium vector environment, whose copies can only step all together."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Tuple
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from torch import Tensor

from voltrl.core import EnvConfig
from voltrl.core.composite import named_parts
from voltrl.core.record import on_host
from voltrl.core.seeding import episode_seed
from voltrl.envs.arrays import as_flags
from voltrl.envs.batched.base import NativeBatch, numbers_in
from voltrl.envs.batched.masks import batch_method, flags_of, given_by_batch, with_flags
from voltrl.envs.generators import OwnGenerators
from voltrl.envs.gym_api import reset_result, step_result
from voltrl.envs.own_reward import OwnRewards
from voltrl.envs.protocol import Outcome, chosen, mask_of
from voltrl.envs.rendering import resized
from voltrl.envs.state.hidden import attributes_of, lost_attributes
from voltrl.envs.state.history import History
from voltrl.envs.state.layers import StatefulLayers
from voltrl.envs.state.statistics import Statistics, normalizers_of, statistics_of, use_statistics_in
from voltrl.errors import UserError, require
from voltrl.system.tree import Tree, leaves, map_tree

MOST_ROUNDS, MOST_STEPS = 2**14, 2**20
"""A resume replays at most so many calls, and so many steps of all copies together."""


class LockstepEnvs(NativeBatch):
    """A reset that leaves no other episode running resets the whole simulator, with the first of its seeds.

    Any other reset follows the simulator's auto-reset mode. With `DISABLED`, it resets those copies. With `SAME_STEP`,
    the simulator has done so already. With `NEXT_STEP`, it does so in its next step, and the copies are `waiting` until
    then. A copy that is not chosen for a step gets a filler action, which ends any episode that it had.

    Args:
        make: Builds the vector environment, and returns it with its time limit.
    """

    in_lockstep = True

    def __init__(
        self,
        config: EnvConfig,
        make: Callable[[], tuple[Any, int | None]],
        *,
        can_resume: bool,
        is_training: bool,
        seed: int,
    ) -> None:
        self._new_batch = partial(LockstepEnvs, config, make, can_resume=False, is_training=is_training, seed=seed)
        self._make, self._seed, self._is_training = make, episode_seed(seed, "construction"), is_training
        self.config, self._generators = config, OwnGenerators(always=True)
        time_limit = self._build()
        env = self._env
        spaces, has_method = (env.single_observation_space, env.single_action_space), self._action_masks is not None
        super().__init__(config, env.num_envs, spaces, can_resume=can_resume, has_mask_method=has_method)
        self.spec = replace(self.spec, episode_length=time_limit, terminates=True)
        self.may_wait, self.normalizers = self._mode == AutoresetMode.NEXT_STEP, normalizers_of(env, self._layers)
        self._ended = np.zeros(len(self), bool)  # the simulator has not reset these yet
        self._fresh = np.zeros(len(self), bool)  # these stand at the start of an episode
        self._latest: Tree = None
        self._device: torch.device | None = None  # None if the simulator takes NumPy arrays
        self._history, self._start, self._rounds = History(len(self)), dict[str, Any](), 0

    @property
    def waiting(self) -> np.ndarray | None:
        return self._ended if self.may_wait and self._running.any() else None

    def reset(self, mask: Tensor, seeds: Sequence[int], tasks: Sequence[int] | None = None) -> Tree:
        indices = chosen(mask, len(self))
        self._running[indices] = False
        stale = indices[~self._fresh[indices]]
        if not self._running.any() or (len(stale) and self._mode != AutoresetMode.DISABLED):
            self._start_history(seeds[0] % 2**31, with_reset=True)
            self._reset_all(seeds[0] % 2**31)
        elif len(stale):
            self._reset_some(stale)
        self._begin(indices)
        return map_tree(itemgetter(indices), self._latest)

    def step(self, actions: Tensor, mask: Tensor | None = None) -> Outcome:
        indices = chosen(mask, len(self))
        self._require_running(indices)
        if self._mode == AutoresetMode.DISABLED and self._ended.any():  # such a simulator refuses to step them
            self._reset_some(np.flatnonzero(self._ended))
        given = on_host(actions).numpy()
        everyone = np.zeros((len(self), *given.shape[1:]), given.dtype)
        if self._masks.source is not None:
            self._masks.values.choose_first(flags := flags_of(self._latest), everyone)
        everyone[indices], self._running[:] = given, False
        if self._rounds >= MOST_ROUNDS or self._history.steps >= MOST_STEPS:
            self._start_history(episode_seed(self._start["seed"], "later") % 2**31, with_reset=False)
        require(
            self._lengths[indices].max() <= (self.spec.episode_length or math.inf),
            f"{self.config.id} was built with max_episode_steps={self.spec.episode_length}, but has not truncated an "
            "episode then. A vector environment must keep its time limit itself.",
        )
        earlier = self._latest
        results, info = self._step_all(everyone)
        if self._masks.source is not None:
            self._masks.check_taken(flags[indices], given)
        observation, numbers = map_tree(itemgetter(indices), self._latest), numbers_in(info, len(self))
        if self._mode == AutoresetMode.SAME_STEP and (ended := np.flatnonzero(self._fresh[indices])).size:
            final = self._final_observations(info, indices[ended], earlier)
            map_tree(lambda rows, new: rows.__setitem__(ended, new.to(rows.device)), observation, final)
            numbers = _with_final_info(numbers, info, self._fresh)
        numbers = {name: column[indices] for name, column in numbers.items()}
        return self._record(indices, observation, [column[indices] for column in results], numbers)

    def first_info(self) -> Mapping[str, Any]:
        return self._generators.call(partial(reset_result, self.config.id, self._env, seed=0))[1]

    def statistics(self) -> list[Statistics]:
        return [statistics_of(self._env, self._layers)]

    def use_statistics(self, statistics: Statistics, *, frozen: bool) -> None:
        use_statistics_in(self._env, self._layers, statistics, frozen=frozen)

    def rewind(self) -> None:
        self._running[:] = False
        if self._latest is not None and not self._layers.rewind():
            self._env.close()
            self._build()

    def state_dict(self) -> dict[str, Any]:
        if not self.can_resume or self._latest is None:
            return super().state_dict()
        simulator = {**self._start, **self._history.state_dict(), "now": self._layers.state_dict()}
        return {**self._episodes_state(self._latest), "simulator": simulator, "attributes": attributes_of(self._env)}

    def load_state_dict(self, state: dict[str, Any]) -> Tensor:
        self._running[:], saved = False, state.get("simulator")
        if saved is None:
            return torch.tensor(self._running)
        self.is_restored = saved["with_reset"] or bool(saved["before"])
        if self.is_restored:
            self._replay(saved)
        self._layers.load_state_dict(saved["now"])
        if not self.is_restored:
            return torch.tensor(self._running)
        self.hidden_state = lost_attributes(state["attributes"], self._env, partial(self._replay_anew, saved))
        goes_on = self._load_episodes(state, self._latest).tolist()
        is_stuck = self._mode == AutoresetMode.SAME_STEP and not (self._running | self._fresh).all()
        if is_stuck or goes_on != ["observation" in each for each in state["episodes"]]:
            self._running[:] = False  # only a reset of all copies is sure to work
        return torch.tensor(self._running)

    def draw(self, index: int, size: int) -> np.ndarray:
        frames = self._env.render() if getattr(self._env, "render_mode", None) == "rgb_array" else None
        if frames is None:
            return self._picture(self._latest, index, size)
        return resized(on_host(torch.as_tensor(frames[index])).numpy(), size)

    def frames_per_second(self, index: int) -> float:
        return self._env.metadata.get("render_fps") or 30

    def separate_copies(self) -> Sequence[Callable[[], Any]]:
        """Return the functions that make the copies of a plain `SyncVectorEnv`, which are better stepped one by one."""
        if not self._is_plain:
            return ()
        if isinstance(self._env.env_fns, Sequence):
            return self._env.env_fns
        make, unused = self._make, dict[int, Any]()  # it has used up a generator, as from make_vec before Gymnasium 1.4

        def take(index: int) -> Any:
            if index not in unused:
                unused.update(enumerate(make()[0].envs))
            return unused.pop(index)

        return [partial(take, index) for index in range(len(self))]

    def close(self) -> None:
        self._env.close()

    def _build(self) -> int | None:
        """Make the simulator, and return its time limit."""
        (self._env, time_limit), _ = self._generators.build(self._seed, self._make)
        self._mode, self._layers = _mode_of(self._env, self.config), StatefulLayers(self._env)
        self._is_plain = type(self._env) is SyncVectorEnv and not self.config.wrappers
        self._stepped = self._env
        if not (self._is_training or self._is_plain):
            self._stepped = self._generators.call(OwnRewards, self._env, self.config.id)
        self._layers.mark_start()
        method = None if self.config.action_masks is False else batch_method(self._env)
        self._action_masks = None if method is None else partial(self._generators.call, method)
        return time_limit

    def _start_history(self, seed: int, *, with_reset: bool) -> None:
        """A replay begins here: with a reset of all copies, or else with the state that the simulator can save."""
        before = self._layers.state_dict(before_any_reset=self._latest is None) if self.can_resume else {}
        self._start = {"seed": seed, "with_reset": with_reset, "before": before, "ended": torch.tensor(self._ended)}
        self._history, self._rounds = History(len(self)), 0
        self._generators.seed(seed)

    def _replay_anew(self, saved: dict[str, Any]) -> Any:
        twin = self._new_batch()
        if self._masks.source == "info":
            twin.use_info_masks()
        twin._replay(saved)
        return twin._env

    def _replay(self, saved: dict[str, Any]) -> None:
        if not saved["with_reset"]:
            self._reset_all(saved["seed"])  # a simulator may need one before it can take a state
            self._ended = saved["ended"].numpy().copy()
        self._layers.load_state_dict(saved["before"])
        self._start_history(saved["seed"], with_reset=saved["with_reset"])
        if saved["with_reset"]:
            self._reset_all(saved["seed"])
        for indices, actions in History.from_state(saved):
            if actions is None:
                self._reset_some(indices)
            elif self._mode == AutoresetMode.DISABLED and self._ended.any():
                return  # the replay has gone another way
            else:
                self._step_all(actions)

    def _reset_all(self, seed: int) -> None:
        observation, info = self._generators.call(partial(reset_result, self.config.id, self._env, seed=seed))
        self._device = next((each.device for _, each in named_parts(observation) if isinstance(each, Tensor)), None)
        self._running[:], self._ended[:], self._fresh[:], self._lengths[:] = False, False, True, 0
        self._keep(observation, info)

    def _reset_some(self, indices: np.ndarray) -> None:
        if self.can_resume:
            self._history.add(indices)
        earlier, options = self._latest, {"reset_mask": mask_of(indices, len(self)).numpy()}
        others = np.flatnonzero(self._running)
        self._keep(
            *self._generators.call(partial(reset_result, self.config.id, self._env, options=options)), only=indices
        )
        require(
            all(same for _, same in leaves(map_tree(lambda a, b: a[others].equal(b[others]), earlier, self._latest))),
            f"{self.config.id} does not reset by itself, so its reset() must reset only the copies in "
            'options["reset_mask"], and return the latest observation of the others. It changed those too.',
        )
        self._ended[indices], self._fresh[indices] = False, True

    def _step_all(self, actions: np.ndarray) -> tuple[list[np.ndarray], dict[str, Any]]:
        """Return the rewards and the two flags of all copies, and the info."""
        name, sent = self.config.id, self._checks.actions.batch(actions, self._device)
        if self.can_resume:
            self._history.add(np.arange(len(self)), actions)
        self._rounds += 1
        observation, reward, *flags, info = step_result(name, self._generators.call(self._stepped.step, sent))
        roles = zip(("terminated", "truncated"), flags, strict=True)
        terminated, truncated = (as_flags(name, role, flag, (len(self),)) for role, flag in roles)
        require(
            self.config.autoreset_mode != "NEXT_STEP" or not info.keys() & {"final_obs", "final_observation"},
            f"{name} gives a final observation in its info. Set env.autoreset_mode=SAME_STEP.",
        )
        is_over = (terminated | truncated) & (self._mode != AutoresetMode.SAME_STEP)
        self._keep(observation, info, steps=1, is_over=is_over)
        if self._mode == AutoresetMode.SAME_STEP:
            self._fresh = terminated | truncated
        else:
            self._fresh, self._ended = self._ended, (terminated | truncated) & ~self._ended
        return [self._checks.rewards(reward, self._lengths + 1), terminated, truncated], info

    def _keep(
        self, observation: Any, info: dict[str, Any], steps: int = 0, is_over: Any = False, only: Any = slice(None)
    ) -> None:
        """The simulator may write to its own arrays again, so they are copied. `only` these copies have a new mask."""
        earlier, lengths, masks = self._latest, self._lengths + steps, self._masks
        self._latest = map_tree(Tensor.clone, self._checks.batch(observation, lengths))
        if masks.source is None:
            return masks.watch([info])
        given, rows = (
            given_by_batch(masks, len(self), observation, info, self._action_masks),
            np.arange(len(self))[only],
        )
        flags = np.ones((len(self), masks.values.size), bool) if earlier is None else flags_of(earlier).copy()
        flags[rows] = masks.values.rows(
            [given[row] for row in rows], lengths[rows], np.broadcast_to(is_over, len(rows))
        )
        self._latest = with_flags(self._latest, flags)

    def _final_observations(self, info: dict[str, Any], indices: np.ndarray, earlier: Tree) -> Tree:
        final, steps = info.get("final_obs", info.get("final_observation")), self._lengths + 1
        if final is None:
            require(
                self.config.final_obs == "previous",
                f'{self.config.id} resets in the same step, and does not give info["final_obs"].\nLet it give that. Or '
                "set env.final_obs=previous to store the observation before, which biases the values at a time limit.",
            )
            return map_tree(itemgetter(indices), earlier)
        is_tuple = isinstance(self._env.single_observation_space, Tuple) and isinstance(final, tuple)
        is_list = not is_tuple and (
            isinstance(final, list | tuple) or getattr(final, "dtype", None) == np.dtype(object)
        )
        if is_list:
            rows = map_tree(torch.from_numpy, self._checks.observations([final[i] for i in indices], steps[indices]))
        else:
            rows = self._checks.batch(_rows_of(final, indices), steps[indices])
        if (masks := self._masks).source is None:
            return rows
        if is_list and masks.source == "observation":
            given = [masks.given(each, {}, None) for each in final]
        else:
            last_info = info.get("final_info")
            given = given_by_batch(masks, len(self), final, last_info if isinstance(last_info, dict) else {})
        return with_flags(rows, masks.values.rows([given[i] for i in indices], steps[indices], [True] * len(indices)))


def _rows_of(batch: Any, indices: np.ndarray) -> Any:
    """Pick rows from a batch of observations. A batch of texts is a sequence of strings."""
    if isinstance(batch, dict):
        return {key: _rows_of(part, indices) for key, part in batch.items()}
    if isinstance(batch, tuple | list) and any(isinstance(each, str) for each in batch):
        return [batch[index] for index in indices]
    return tuple(_rows_of(part, indices) for part in batch) if isinstance(batch, tuple) else batch[indices]


def _with_final_info(numbers: dict[str, np.ndarray], info: dict[str, Any], ended: np.ndarray) -> dict[str, np.ndarray]:
    """Where a copy has reset in the same step, the info is that of its reset, and `final_info` that of its step."""
    if not isinstance(info.get("final_info"), dict):
        return numbers
    final = numbers_in(info["final_info"], len(ended))
    return {name: np.where(ended, final.get(name, np.nan), numbers.get(name, np.nan)) for name in numbers | final}


def _mode_of(env: Any, config: EnvConfig) -> AutoresetMode:
    if isinstance(env, SyncVectorEnv | AsyncVectorEnv):  # these can reset single copies, so none has to wait
        return AutoresetMode.SAME_STEP if env.autoreset_mode == AutoresetMode.SAME_STEP else AutoresetMode.DISABLED
    if config.autoreset_mode is not None:
        return AutoresetMode[config.autoreset_mode]
    require(
        "autoreset_mode" in env.metadata,
        f'{config.id} has no metadata["autoreset_mode"], so it is not known when it resets a copy that has ended.\n'
        "Declare that, or set env.autoreset_mode to SAME_STEP (in the step that ends the episode), NEXT_STEP (in the "
        'step after it) or DISABLED (only when reset gets options["reset_mask"]).',
    )
    try:
        return AutoresetMode(env.metadata["autoreset_mode"])
    except ValueError as error:
        raise UserError(f'{config.id} has an unknown metadata["autoreset_mode"]: {error}.') from None
