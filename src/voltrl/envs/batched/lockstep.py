"""`LockstepEnvs` plays in a batched simulator, whose copies can only step all together."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Tuple
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper
from torch import Tensor

from voltrl.core import EnvConfig
from voltrl.core.record import on_host, take_rows, to_device
from voltrl.core.seeding import episode_seed
from voltrl.core.spec import MASK
from voltrl.envs.batched.base import NativeBatch
from voltrl.envs.batched.simulator import Simulator, time_limit_of
from voltrl.envs.generators import OwnGenerators
from voltrl.envs.gym import with_user_wrappers
from voltrl.envs.gym_api import reset_result, step_result
from voltrl.envs.infos import columns_of, log_of
from voltrl.envs.masks import mask_method
from voltrl.envs.own_reward import OwnRewards
from voltrl.envs.protocol import Chosen, Outcome, with_rows
from voltrl.envs.rendering import resized
from voltrl.envs.state.hidden import attributes_of, lost_attributes
from voltrl.envs.state.history import CallLog, saved_calls
from voltrl.envs.state.layers import StatefulLayers
from voltrl.envs.state.statistics import Statistics, normalizers_of, statistics_of, thaw, use_statistics_in
from voltrl.errors import UserError, require
from voltrl.system.tree import Tree, leaves, map_tree

MOST_CALLS, MOST_VALUES = 2**14, 2**24
"""A resume replays at most so many calls, with so many values in their actions."""
_SAME_STEP, _NEXT_STEP, _DISABLED = AutoresetMode.SAME_STEP, AutoresetMode.NEXT_STEP, AutoresetMode.DISABLED


class LockstepEnvs(NativeBatch):
    """A reset that leaves no other episode running resets the whole simulator, with the first of its seeds.

    Any other reset follows the simulator's auto-reset mode. With `DISABLED`, it resets those copies. With `SAME_STEP`,
    the simulator has done so already. With `NEXT_STEP`, it does so in its next step, which is not `valid` for them.
    A copy that is not chosen for a step has to take it too, which ends any episode that it had.

    Batches that share a simulator have their own wrappers. When one of them is reset, the others' episodes end.
    """

    def __init__(self, config: EnvConfig, simulator: Simulator, *, can_resume: bool, is_training: bool) -> None:
        super().__init__(config, simulator.env.num_envs, can_resume=can_resume)
        self._simulator, self._generators = simulator, OwnGenerators(always=True)
        self._generators.seed(0)
        self._env = env = with_user_wrappers(simulator.env, config, VectorWrapper)
        self._stepped = env if is_training else self._generators.call(OwnRewards, env, config.id)
        self._mode, self._layers = _mode_of(env, config), StatefulLayers(env)
        self._ended = np.zeros(len(self), bool)  # the simulator has not reset these yet
        self._fresh = np.zeros(len(self), bool)  # these stand at the start of an episode
        self._everyone, self._calls, self._start = np.arange(len(self)), CallLog(len(self)), dict[str, Any]()
        self._kept: dict[str, Any] | None = None  # the layers' state, while another batch has the simulator
        self._frozen: list[Any] = []
        has_info_mask = self._probe()
        method = None if config.action_masks is False else _mask_method(env)
        self._action_masks = None if method is None else partial(self._generators.call, method)
        spaces = env.single_observation_space, env.single_action_space
        self._use_spaces(*spaces, has_mask_method=method is not None, has_info_mask=has_info_mask)
        limit = min(filter(None, (time_limit_of(config), simulator.time_limit)), default=None)
        self.spec = replace(self.spec, episode_length=limit, terminates=True)
        self.resets_take_a_step, self.normalizers = self._mode == _NEXT_STEP, normalizers_of(env, self._layers)
        self._is_open, self._keeps_simulator = True, False
        simulator.users += 1

    def reset(self, mask: Chosen, seeds: Iterable[int], tasks: Sequence[int] | None = None) -> Tree:
        self._take_over()
        chosen = self._chosen(mask)
        self.is_running, stale = self.is_running & ~chosen, chosen & ~self._fresh
        if self._mode == _NEXT_STEP:
            stale &= ~self._ended
        if not self.is_running.any() or (self._mode != _DISABLED and stale.any()):
            chosen = chosen | self.is_running
            self._start_calls(int(next(iter(seeds))) % 2**31, with_reset=True)
            self._reset_all(self._start["seed"])
        elif stale.any():
            self._reset_some(stale)
        self._count_reset(chosen)
        return self._latest

    def step(self, actions: Tensor, mask: Chosen | None = None) -> Outcome:
        self.is_running = chosen = self._stepping(mask)
        if self._mode == _DISABLED and self._ended.any():  # such a simulator refuses to step them
            self._reset_some(self._ended)
        if len(self._calls) >= MOST_CALLS or self._calls.size >= MOST_VALUES:
            self._start_calls(episode_seed(self._start["seed"], "later") % 2**31, with_reset=False)
        valid, earlier = chosen & ~self._ended, self._latest
        self._check_taken(actions, valid)
        reward, terminated, truncated, info = self._step_all(
            actions if mask is None else self._allowed(actions, chosen)
        )
        observation, numbers, lacks_final = self._latest, dict(columns_of(info, len(self), self.device)), None
        if self._mode == _SAME_STEP and len(ended := (self._fresh & valid).nonzero()[0]):
            final, rows = self._final_observations(info, ended), self._send(ended)
            if final is None:
                final = map_tree(partial(take_rows, ended), earlier)
                lacks_final = None if self.config.final_obs == "previous" else torch.from_numpy(self._fresh & valid)
            observation = map_tree(partial(with_rows, rows), observation, final)
            numbers = self._with_final_info(numbers, info)
        is_late = valid & ~(terminated | truncated) & (self.step_count + 1 >= (self.spec.episode_length or math.inf))
        if is_late.any():  # only a reset of all copies can keep a time limit that the simulator does not keep
            truncated = truncated | (is_late if self._mode == _DISABLED else ~terminated)
        flags = [valid, terminated, truncated]
        return self._outcome(observation, reward, flags, numbers, lacks_final=lacks_final, log=log_of(info))

    def statistics(self) -> list[Statistics]:
        return [statistics_of(self._env, self._layers)]

    def use_statistics(self, statistics: Statistics, *, frozen: bool) -> None:
        self._take_over()
        self._frozen += use_statistics_in(self._env, self._layers, statistics, frozen=frozen)

    def rewind(self) -> None:
        self._take_over()
        self.is_running = np.zeros(len(self), bool)
        self._layers.rewind()

    def state_dict(self) -> dict[str, Any]:
        now = self._layers.state_dict() if self._kept is None else self._kept
        calls = {**self._start, **self._calls.state_dict()} if self._start and self.can_resume else {}
        state = {"simulator": {**calls, "now": now}, "attributes": attributes_of(self._env) if calls else {}}
        return {**self._episodes_state(), **state, "steps_lost": self.steps_lost}

    def load_state_dict(self, state: dict[str, Any]) -> Tree:
        self._take_over()
        saved, self.steps_lost = state["simulator"], state["steps_lost"]
        self.is_restored = "calls" not in saved or saved["with_reset"] or bool(saved["before"])
        if is_replayed := "calls" in saved and self.is_restored:
            self._replay(saved)
        self._layers.load_state_dict(saved["now"])
        if is_replayed:
            if not (saved["with_reset"] or len(self._calls)):  # no call has shown where the saved state stands
                self._latest = map_tree(lambda rows: rows.to(self.device), state["observation"])
            self.hidden_state = lost_attributes(state["attributes"], self._env)
            self._load_episodes(state)
        if not (is_replayed and np.array_equal(self.is_running, state["is_running"])):
            self.is_running = np.zeros(len(self), bool)  # only a reset of all copies is sure to work
        return self._latest

    def draw(self, index: int, size: int) -> np.ndarray:
        """Isaac Lab and mjlab render one picture of the scene, and others one for each copy."""
        frames = self._env.render() if getattr(self._env, "render_mode", None) == "rgb_array" else None
        if frames is not None:
            frame = frames if getattr(frames, "ndim", None) == 3 else frames[index]
            return resized(on_host(torch.as_tensor(frame)).numpy(), size)
        picture = self._picture(index, size)
        fix = " If it can render, add +env.kwargs.render_mode=rgb_array." if self._simulator.is_shared else ""
        require(picture is not None, f"{self.config.id} gives no images, so it cannot be filmed.{fix}")
        return picture  # type: ignore[return-value]

    def frames_per_second(self, index: int) -> float:
        return getattr(self._env.unwrapped, "metadata", {}).get("render_fps") or 30

    def keep_simulator(self) -> None:
        self._keeps_simulator = self._simulator.is_shared

    def close(self) -> None:
        if self._is_open:
            self._is_open, self._simulator.users = False, self._simulator.users - 1
            if self._simulator.player is self:
                thaw(self._frozen)
                self._simulator.player = None
            if not self._keeps_simulator:
                self._simulator.release(self._env)

    def _probe(self) -> bool:
        """Reset once, to see the simulator's device and whether its info has a mask. The layers then forget that."""
        self._take_over()
        self._layers.mark_start()
        observation, info = self._generators.call(partial(reset_result, self.config.id, self._env, seed=0))
        if not self._layers.rewind():  # a layer has a state only after its first reset
            self._layers.mark_start()
        self._simulator.settle(observation)
        self.device = self._simulator.device or self.device
        return MASK in info

    def _take_over(self) -> None:
        if (other := self._simulator.player) is self:
            return
        if other is not None:
            other.steps_lost = max(other.steps_lost, int(other.step_count.max(where=other.is_running, initial=0)))
            other._kept, other.is_running = other._layers.state_dict(), np.zeros(len(other), bool)
            other._start, other._calls = {}, CallLog(len(other))
            thaw(other._frozen)
        self._layers.load_state_dict(self._kept or {})
        self._simulator.player, self._kept = self, None

    def _start_calls(self, seed: int, *, with_reset: bool) -> None:
        """A replay begins here: with a reset of all copies, or else with the state that the simulator can save."""
        before = self._layers.state_dict() if self.can_resume else {}
        self._start = {"seed": seed, "with_reset": with_reset, "before": before, "ended": torch.tensor(self._ended)}
        self._calls = CallLog(len(self))
        self._generators.seed(seed)

    def _replay(self, saved: dict[str, Any]) -> None:
        if not saved["with_reset"]:
            self._reset_all(saved["seed"])
            self._ended = saved["ended"].numpy()
        self._layers.load_state_dict(saved["before"])
        self._start_calls(saved["seed"], with_reset=saved["with_reset"])
        if saved["with_reset"]:
            self._reset_all(saved["seed"])
        for indices, actions in saved_calls(saved):
            if actions is None:
                self._reset_some(np.isin(self._everyone, indices))
            elif self._mode == _DISABLED and self._ended.any():
                return  # the replay has gone another way
            else:
                self._step_all(to_device(actions, self.device))

    def _reset_all(self, seed: int) -> None:
        observation, info = self._generators.call(partial(reset_result, self.config.id, self._env, seed=seed))
        self.is_running, self._ended, self._fresh = np.zeros(len(self), bool), self._everyone < 0, self._everyone >= 0
        self.step_count = np.zeros(len(self), np.int64)
        self._keep(self._checks.batch(observation, self.step_count), observation, info, self._ended)

    def _reset_some(self, chosen: np.ndarray) -> None:
        if self.can_resume:
            self._calls.add(chosen.nonzero()[0])
        earlier, options, others = self._latest, {"reset_mask": chosen.copy()}, self._send(self.is_running.nonzero()[0])
        observation, info = self._generators.call(partial(reset_result, self.config.id, self._env, options=options))
        self._keep(self._checks.batch(observation, self.step_count * ~chosen), observation, info, ~chosen)
        if self._masks.source is not None:  # only the chosen copies have a new one
            self._latest[MASK] = self._latest[MASK].where(self._send(chosen)[:, None], earlier[MASK])
        for _, is_same in leaves(map_tree(lambda was, now: (was[others] == now[others]).all(), earlier, self._latest)):
            self._checks.require(
                is_same,
                f"{self.config.id} does not reset by itself, so its reset() must reset only the copies in "
                'options["reset_mask"], and return the latest observation of the others. It changed those too.',
            )
        self._ended, self._fresh = self._ended & ~chosen, self._fresh | chosen

    def _step_all(self, actions: Tensor) -> tuple[Tensor, np.ndarray, np.ndarray, dict[str, Any]]:
        """Return the rewards and the two flags of all copies, and the info."""
        name, checks, steps = self.config.id, self._checks, self.step_count + 1
        sent = checks.batch_actions(actions, self._simulator.device)
        if self.can_resume:
            self._calls.add(self._everyone, actions)
        observation, reward, *flags, info = step_result(name, self._generators.call(self._stepped.step, sent))
        converted, reward = checks.batch(observation, steps), checks.rewards(reward, steps)
        terminated, truncated = checks.flags(*flags, len(self))  # type: ignore[call-arg]
        if self._mode == _SAME_STEP:
            self._fresh = terminated | truncated
        else:
            self._fresh, self._ended = self._ended, (terminated | truncated) & ~self._ended
            require(
                self.config.autoreset_mode != "NEXT_STEP" or not info.keys() & {"final_obs", "final_observation"},
                f"{name} gives a final observation in its info. Set env.autoreset_mode=SAME_STEP.",
            )
        self._keep(converted, observation, info, self._ended)
        return to_device(reward, self.device), terminated, truncated, info

    def _keep(self, converted: Tree, observation: Any, info: dict[str, Any], is_over: np.ndarray) -> None:
        if self._masks.source is None:
            self._masks.watch([info])
        else:
            given = self._given_masks(observation, info, self._action_masks)
            converted = self._with_masks(converted, *given, self.step_count, is_over)
        self._latest = converted

    def _given_masks(self, observation: Any, info: Any, method: Any = None) -> tuple[np.ndarray, np.ndarray]:
        """By Gymnasium's convention, an info's `_NAME` says who has a `NAME`."""
        flags, is_given = self._masks.parse(self._masks.given(observation, info, method), len(self))
        return flags, is_given & np.asarray(info.get(f"_{MASK}", True) if self._masks.source == "info" else True)

    def _allowed(self, actions: Tensor, chosen: np.ndarray) -> Tensor:
        """Give the copies that are not chosen an action that their masks allow."""
        if self._masks.source is None:
            return actions
        rows, first = on_host(actions).numpy().copy(), self._masks.first_allowed(on_host(self._latest[MASK]).numpy())
        rows.reshape(len(self), -1)[~chosen, self.spec.action.continuous :] = first[~chosen]
        return torch.from_numpy(rows)

    def _final_observations(self, info: dict[str, Any], indices: np.ndarray) -> Tree:
        """Gymnasium's own batches list an observation for each copy, and robot simulators give a batch of them."""
        final, steps = info.get("final_obs", info.get("final_observation")), self.step_count[indices] + 1
        if final is None:
            return None
        is_tuple = isinstance(self._env.single_observation_space, Tuple) and isinstance(final, tuple)
        is_list = not is_tuple and (
            isinstance(final, list | tuple) or getattr(final, "dtype", None) == np.dtype(object)
        )
        if is_list:
            rows = map_tree(self._send, self._checks.observations([final[index] for index in indices], steps))
        else:
            rows = self._checks.batch(_rows_of(final, indices), steps)
        if self._masks.source is None:
            return rows
        if is_list and self._masks.source == "observation":
            flags, is_given = self._masks.parse([self._masks.given(each, {}, None) for each in final], len(self))
        else:
            flags, is_given = self._given_masks(final, info["final_info"] if _has_final_info(info) else {})
        return self._with_masks(rows, flags[indices], is_given[indices], steps, np.ones(len(indices), bool))

    def _with_final_info(self, numbers: dict[str, Tensor], info: dict[str, Any]) -> dict[str, Tensor]:
        """Where a copy has reset in the same step, the info is that of its reset, and `final_info` that of its step."""
        if not _has_final_info(info):
            return numbers
        final, ended = dict(columns_of(info["final_info"], len(self), self.device)), self._send(self._fresh)
        return {
            name: torch.where(ended, final.get(name, math.nan), numbers.get(name, math.nan)) for name in numbers | final
        }


def _has_final_info(info: dict[str, Any]) -> bool:
    return isinstance(info.get("final_info"), dict)


def _rows_of(batch: Any, indices: np.ndarray) -> Any:
    """Pick rows from a batch of observations. A batch of texts is a sequence of strings."""
    if isinstance(batch, Mapping):
        return {key: _rows_of(part, indices) for key, part in batch.items()}
    if isinstance(batch, tuple | list) and any(isinstance(each, str) for each in batch):
        return [batch[index] for index in indices]
    return tuple(_rows_of(part, indices) for part in batch) if isinstance(batch, tuple) else take_rows(indices, batch)


def _mask_method(env: Any) -> Callable[[], Any] | None:
    """Return the `action_masks` method of a vector environment, or else one that asks each of its copies."""
    if (method := mask_method(env)) is not None or not isinstance(
        base := env.unwrapped, SyncVectorEnv | AsyncVectorEnv
    ):
        return method
    return (lambda: list(base.call("action_masks"))) if all(base.call("has_wrapper_attr", "action_masks")) else None


def _mode_of(env: Any, config: EnvConfig) -> AutoresetMode:
    if isinstance(env, SyncVectorEnv | AsyncVectorEnv):  # these can reset single copies, so none has to wait
        return _SAME_STEP if env.autoreset_mode == _SAME_STEP else _DISABLED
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
