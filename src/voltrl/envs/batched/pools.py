"""`PoolEnvs` runs EnvPool (Weng et al., 2022), which steps a whole batch in threads of its own."""

import math
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from voltrl.core import EnvConfig
from voltrl.core.composite import Composite
from voltrl.core.spaces import MultiDiscrete
from voltrl.core.spec import MASK
from voltrl.envs.batched.base import NativeBatch, refuse_settings
from voltrl.envs.infos import columns_of
from voltrl.envs.protocol import Chosen, Outcome, with_rows
from voltrl.envs.state.history import CallLog, saved_calls
from voltrl.errors import UserError, did_you_mean, require
from voltrl.system.extras import install_extra
from voltrl.system.tree import Tree, map_tree

RESEED_STEPS = 2**18
"""A new pool is made after about this many steps of all copies together. It bounds the time that a resume takes."""

_OURS = {"num_envs", "batch_size", "num_threads", "seed", "env_seed", "max_episode_steps", "gym_reset_return_info"}
_NOT_FROM_A_FILE = ("path", "file", "dir", "save", "args", "cmd")  # EnvPool would read or write what these name
_BOOKKEEPING = ("env_id", "players", "elapsed_step")
_MASK_KEYS = (MASK, "legal_action_mask")
_NO_LIMIT = 2**31 - 1


@dataclass(eq=False)
class _Pool:
    simulator: Any
    seeds: list[int]
    calls: CallLog
    members: np.ndarray  # the mask of the copies whose latest episode began here


class PoolEnvs(NativeBatch):
    """A batch of one of EnvPool's tasks.

    EnvPool takes seeds only when a pool is made, and cannot save its state. So a reset that leaves no other episode
    running makes a new pool from its seeds. In any other reset, a copy draws on from the seed that it already has.
    To resume, all calls to the pool are made again. To keep those few, a new pool is also made every `RESEED_STEPS`.
    Each copy moves to it when its episode ends, so no episode is cut.

    An ended episode is always reset explicitly, so EnvPool's reset pseudo-step is never stored.

    Args:
        name, settings: What `envpool.make` takes.
        logs_info: Whether the numbers in the task's info are worth logging.
        joins_lives: Plays on where Atari's `episodic_life` ends an episode before the game is over.
    """

    def __init__(
        self,
        config: EnvConfig,
        count: int,
        name: str,
        settings: dict[str, Any],
        *,
        can_resume: bool,
        logs_info: bool = True,
        joins_lives: bool = False,
    ) -> None:
        self._name, self._settings, self._logs_info, self._joins_lives = name, settings, logs_info, joins_lives
        facts = import_envpool().make_spec(name, **settings)
        super().__init__(config, count, can_resume=can_resume)
        self._mask_key = next((key for key in _MASK_KEYS if f"info:{key}" in facts.state_array_spec), None)
        with warnings.catch_warnings(action="ignore"):  # Gymnasium remarks that EnvPool's bounds are float64
            spaces = facts.observation_space, facts.action_space
        self._use_spaces(*spaces, has_mask_method=False, has_info_mask=self._mask_key is not None)
        require(
            not isinstance(self.spec.action, Composite) or isinstance(self.spec.action.parts, MultiDiscrete),
            f"{config.id} acts in {facts.action_space}, and voltrl gives EnvPool only one array of actions.",
        )
        self._time_limit = config.max_episode_steps or facts.config.max_episode_steps
        length = None if self._time_limit == _NO_LIMIT else self._time_limit
        self.spec = replace(self.spec, episode_length=length, terminates=True)
        self._lifetime = count * int(np.clip(RESEED_STEPS // count, 256, 4096))
        self._pools: list[_Pool] = []  # the oldest first
        self._steps = 0  # since the newest was made

    def reset(self, mask: Chosen, seeds: Iterable[int], tasks: Sequence[int] | None = None) -> Tree:
        indices = (chosen := self._chosen(mask)).nonzero()[0]
        self.is_running = self.is_running & ~chosen
        if not self.is_running.any() or self._steps >= self._lifetime:
            seeds = list(seeds)
            every_seed = seeds[0] + np.arange(len(self))  # for copies that join later
            every_seed[indices] = seeds
            self._pools.append(self._new_pool((every_seed % 2**31).tolist()))
            self._steps = 0
        for pool in self._pools[:-1]:
            pool.members &= self.is_running
            if not pool.members.any():
                pool.simulator.close()
                self._pools.remove(pool)
        self._pools[-1].members[indices] = True
        self._count_reset(chosen)
        self._call(self._pools[-1], indices, None)
        return self._latest

    def step(self, actions: Tensor, mask: Chosen | None = None) -> Outcome:
        valid, sent = self._stepping(mask), self._checks.batch_actions(actions, None)
        self._check_taken(actions, valid)
        (terminated, truncated), reward, numbers = np.zeros((2, len(self)), bool), np.zeros(len(self)), dict[str, Any]()
        for pool in self._pools:
            if len(rows := (pool.members & valid).nonzero()[0]):
                reward[rows], terminated[rows], truncated[rows], info = self._call(pool, rows, sent[rows])
                for name, column in columns_of(info, len(rows), self.device):
                    earlier = numbers[name] if name in numbers else column.new_full([len(self)], math.nan)
                    numbers[name] = with_rows(rows, earlier, column)
                self._steps += len(rows)
        steps = self.step_count + 1
        flags = [valid, terminated, truncated | (steps >= self._time_limit)]
        return self._outcome(self._latest, self._checks.rewards(reward, steps), flags, numbers)

    def state_dict(self) -> dict[str, Any]:
        pools = [
            {"seeds": torch.tensor(pool.seeds), "members": torch.tensor(pool.members), **pool.calls.state_dict()}
            for pool in self._pools
        ]
        return {**self._episodes_state(), "pools": pools if self.can_resume else [], "steps": self._steps}

    def load_state_dict(self, state: dict[str, Any]) -> Tree:
        self.close()
        for saved in state["pools"]:
            self._pools.append(pool := self._new_pool(saved["seeds"].tolist()))
            pool.members = saved["members"].numpy().copy()
            for indices, actions in saved_calls(saved):
                if (rows := pool.members[indices]).any():  # the copies of a pool do not affect each other
                    self._call(pool, indices[rows], None if actions is None else actions.numpy()[rows])
        self._steps, self.is_restored = state["steps"], bool(state["pools"])
        if self.is_restored:
            self._load_episodes(state)
        return self._latest

    def draw(self, index: int, size: int) -> np.ndarray:
        picture = self._picture(index, size)
        return super().draw(index, size) if picture is None else picture

    def frames_per_second(self, index: int) -> float:
        return 15

    def close(self) -> None:
        while self._pools:
            self._pools.pop().simulator.close()
        self.is_running = np.zeros(len(self), bool)

    def _new_pool(self, seeds: list[int]) -> _Pool:
        threads = min(len(self), self.config.workers or torch.get_num_threads())  # by default, this rank's cores
        options = {"env_type": "gymnasium", "num_envs": len(self), "num_threads": threads, "env_seed": seeds}
        simulator = import_envpool().make(self._name, **options, **self._settings)
        with warnings.catch_warnings(action="ignore"):
            _ = simulator.observation_space  # EnvPool would build it in its first reset, with Gymnasium's remark
        return _Pool(simulator, seeds, CallLog(len(self)), np.zeros(len(self), bool))

    def _call(self, pool: _Pool, indices: np.ndarray, actions: np.ndarray | None) -> list[Any]:
        """Step some copies of one pool, or reset them if there are no actions. Return a step's results."""
        if self.can_resume:
            pool.calls.add(indices, None if actions is None else torch.from_numpy(actions))
        ids = indices.astype(np.int32)
        given, *results, info = pool.simulator.reset(ids) if actions is None else pool.simulator.step(actions, ids)
        if self._joins_lives and results and (lost := results[1] & (info["terminated"] == 0)).any():
            # EnvPool's own reset step starts the next life. It presses FIRE, which the agent has never had to do.
            given[lost] = pool.simulator.step(np.zeros(lost.sum(), np.int32), ids[lost])[0]
            results[1] = results[1] & ~lost
        observation = self._checks.batch(given, steps := self.step_count[indices] + (actions is not None))
        if self._masks.source is not None:
            is_over = results[1] | results[2] | (steps >= self._time_limit) if results else np.zeros(len(ids), bool)
            masks = self._masks.parse(self._masks.given(given, {MASK: info.get(self._mask_key)}, None), len(ids))
            observation = self._with_masks(observation, *masks, steps, is_over)
        self._latest = map_tree(partial(with_rows, indices), self._latest, observation)
        return [*results, {key: value for key, value in info.items() if self._logs_info and key not in _BOOKKEEPING}]


def envpool_task(config: EnvConfig, count: int, *, can_resume: bool, is_training: bool) -> PoolEnvs:
    """Make `envpool/ID`. Outside training, rewards are not clipped and an episode is a whole game."""
    envpool, name = import_envpool(), config.id.removeprefix("envpool/")
    known = envpool.list_all_envs()
    require(
        name in known,
        f"EnvPool has no task {name}.{did_you_mean(name, known)} envpool.list_all_envs() lists its tasks.",
    )
    try:
        options = set(envpool.make_spec(name).config._fields) - _OURS
    except ImportError as error:
        raise UserError(f"Cannot load {config.id}: {error}") from None
    options = {key for key in options if not set(key.split("_")) & set(_NOT_FROM_A_FILE)}
    listed = f"Its options are {', '.join(f'+env.kwargs.{key}' for key in sorted(options))}."
    reason = f"runs inside EnvPool, which has its own settings in place of wrappers. {listed}\n"
    refuse_settings(
        config, reason, action_repeat=1, frame_stack=1, image_size=None, obs=None, wrappers=[], entry_point=""
    )
    for key in config.kwargs:
        require(key in options, f"{config.id} does not take env.kwargs.{key}.{did_you_mean(key, options)}\n{listed}")
    settings = {
        **config.kwargs,
        **({"max_episode_steps": config.max_episode_steps} if config.max_episode_steps else {}),
    }
    try:
        facts = envpool.make_spec(name, **settings).config
    except (TypeError, ValueError, RuntimeError):
        raise UserError(f"A value of env.kwargs={config.kwargs} has the wrong type or size for {config.id}.") from None
    require(facts.max_num_players == 1, f"{config.id} has several players, and voltrl trains one.")
    joins_lives = not is_training and settings.get("episodic_life", False) and "use_fire_reset" in options
    if not is_training:
        settings |= dict.fromkeys(options & {"reward_clip", "episodic_life"}, False)
        settings |= {"episodic_life": True} if joins_lives else {}
    return PoolEnvs(config, count, name, settings, can_resume=can_resume, joins_lives=joins_lives)


def import_envpool() -> Any:
    try:
        import envpool
    except ImportError as error:
        raise UserError(f"Cannot load EnvPool: {error}\nTo install it, run: {install_extra('envpool')}") from None
    return envpool
