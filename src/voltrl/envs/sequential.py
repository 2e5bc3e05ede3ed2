"""`SequentialEnvs` steps Gymnasium environments one after another, in this process."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor

from voltrl.core import EnvConfig
from voltrl.core.env_config import EnvFromPython
from voltrl.core.record import on_host
from voltrl.core.seeding import episode_seed
from voltrl.core.spec import MASK
from voltrl.envs.arrays import LARGEST
from voltrl.envs.checks import Checks
from voltrl.envs.generators import OwnGenerators
from voltrl.envs.gym import env_facts, make_env
from voltrl.envs.infos import as_number, success_in
from voltrl.envs.masks import Masks, joined, mask_method
from voltrl.envs.one_copy import OneCopy
from voltrl.envs.protocol import BatchedEnv, Outcome, chosen
from voltrl.envs.rendering import draw
from voltrl.envs.state.hidden import lost_attributes
from voltrl.envs.state.layers import layers_of
from voltrl.envs.state.statistics import Statistics, normalizers_of, statistics_of, use_statistics_in
from voltrl.envs.suites.defaults import action_repeat
from voltrl.envs.task_sets import tasks_of
from voltrl.system.memory import require_memory
from voltrl.system.temporary import setting
from voltrl.system.tree import Tree, leaves, map_tree


class SequentialEnvs(BatchedEnv):
    """This batch works with any Gymnasium environment. It resumes an episode by replaying its seed and its actions.

    Gymnasium's and TorchRL's batches are not used here, because neither can step only some of its copies.
    `make_envs` describes the arguments.

    Args:
        first: In a worker, the number of its first copy in the whole batch.
        simulators: A function for each copy, which builds its simulator in place of the config.
    """

    def __init__(
        self,
        config: EnvConfig,
        count: int,
        *,
        render: bool = False,
        can_resume: bool = True,
        is_training: bool = False,
        seed: int = 0,
        first: int | None = None,
        simulators: Sequence[Callable[[], Any]] = (),
    ) -> None:
        self.config, self.can_resume, tasks = config, can_resume, tasks_of(config)

        def make(index: int) -> Any:
            if simulators:
                return make_env(EnvFromPython(config.id, make=simulators[index]), is_training=is_training)
            if tasks:
                from voltrl.envs.task_set_env import TaskSetEnv

                return TaskSetEnv(config.id, tasks, render=render)
            return make_env(config, render=render, is_training=is_training)

        def copy(index: int, is_twin: bool = False) -> OneCopy:
            own_seed = episode_seed(seed, "construction", (first or 0) + index)
            generators = OwnGenerators(
                always=first is not None, is_alone=first is not None and count == 1 and not is_twin
            )
            return OneCopy(config.id, partial(make, index), own_seed, can_resume=can_resume, generators=generators)

        self._build_copy = copy
        self._copies = _copies(copy, count, config.id)
        env = self._copies[0].env
        self.spec = env.task_spec if tasks else env_facts(env, config, is_registered=not simulators)
        self.normalizers = normalizers_of(env, self._copies[0].layers)
        has_method = self._copies[0].action_masks is not None
        self.masks = Masks(config, env.observation_space, env.action_space, has_method=has_method)
        self._checks = Checks(config.id, self.masks.other_observations, env.action_space)
        if self.masks.source is not None:
            self._begin_masking()
        self._latest: dict[int, tuple[Tree, int]] = {}  # the latest batch that a copy has a row in, and that row

    def __len__(self) -> int:
        return len(self._copies)

    def reset(self, mask: Tensor, seeds: Sequence[int], tasks: Sequence[int] | None = None) -> Tree:
        indices = chosen(mask, len(self)).tolist()
        starts = zip(indices, seeds, [None] * len(seeds) if tasks is None else tasks, strict=True)
        results = [self._copies[index].reset(seed, task) for index, seed, task in starts]
        observations, infos = [each[0] for each in results], [each[1] or {} for each in results]
        self.masks.watch(infos)
        return map_tree(torch.from_numpy, self._observed(indices, observations, infos, [0] * len(indices)))

    def step(self, actions: Tensor, mask: Tensor | None = None) -> Outcome:
        fields = self.step_arrays(on_host(actions).numpy(), chosen(mask, len(self)))
        return Outcome(*(map_tree(torch.from_numpy, field) for field in fields))

    def step_arrays(self, actions: np.ndarray, indices: np.ndarray | None = None) -> list[Any]:
        places = range(len(self._copies)) if indices is None else indices.tolist()
        observation, columns = self.step_copies(places, actions.copy())
        return [observation, *map(np.array, columns)]

    def step_copies(self, indices: Sequence[int], rows: np.ndarray) -> tuple[Tree, list[Sequence[Any]]]:
        """Return the observations as arrays, and the other fields of an `Outcome` as plain sequences."""
        if len(rows) != len(indices):
            raise ValueError(f"There are {len(rows)} actions for {len(indices)} copies of {self.config.id}.")
        sent = self._checks.actions.each(rows)
        if self.masks.source is not None:
            latest = (self._latest[index] for index in indices)
            self.masks.check_taken(np.array([arrays[MASK][row] for arrays, row in latest]), rows)
        results = [self._copies[index].step(sent[row], rows[row]) for row, index in enumerate(indices)]
        observations, rewards, terminated, truncated, infos, steps = zip(*results, strict=True)
        if not sum(map(abs, rewards)) <= LARGEST:  # for a few numbers, Python is quicker than NumPy
            self._checks.rewards(np.array(rewards), steps)
        columns = [rewards, terminated, truncated]
        if any(infos):
            self.masks.watch(infos)
            columns += _read_infos(infos)
        return self._observed(indices, observations, infos, steps), columns

    def first_info(self) -> Mapping[str, Any]:
        return self._copies[0].first_info()

    def use_info_masks(self) -> None:
        self.masks.source = "info"
        self._begin_masking()

    def episode_infos(self, indices: Sequence[int]) -> list[dict[str, float]]:
        return [self._copies[index].episode.info.summary() for index in indices]

    def statistics(self) -> list[Statistics]:
        return [statistics_of(copy.env, copy.layers) for copy in self._copies]

    def use_statistics(self, statistics: Statistics, *, frozen: bool) -> None:
        for copy in self._copies:
            use_statistics_in(copy.env, copy.layers, statistics, frozen=frozen)

    def rewind(self) -> None:
        for index, copy in enumerate(self._copies):
            if copy.episode.seed is not None and not copy.layers.rewind():
                copy.env.close()
                self._copies[index] = self._new_copy(index)

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        if not self.can_resume:
            return state
        for index, copy in enumerate(self._copies):
            if copy.episode.is_open:
                observations, row = self._latest[index]
                observation = map_tree(lambda array, row=row: torch.tensor(array[row : row + 1]), observations)
                state["episodes"][index] = {**copy.episode.saved(), "observation": observation}
        return {**state, "copies": [copy.state_dict() for copy in self._copies]}

    def load_state_dict(self, state: dict[str, Any]) -> Tensor:
        states, goes_on, hidden = state.get("copies") or [{}] * len(self), [], dict[str, str]()
        for index, (copy, episode, saved) in enumerate(zip(self._copies, state["episodes"], states, strict=True)):
            copy.prepare_replay(saved)
            played = episode if "actions" in episode else saved.get("ended_episode")
            goes_on.append(played is not None and self._replay(index, played) and played is episode)
            copy.finish_replay(saved, goes_on[-1])
            if played is not None:
                attributes = {name: value for name, value in saved.get("attributes", {}).items() if name not in hidden}
                hidden |= lost_attributes(attributes, copy.env, partial(self._replay_anew, index, played, saved))
        self.hidden_state = hidden
        return torch.tensor(goes_on)

    def draw(self, index: int, size: int) -> np.ndarray:
        return draw(self._copies[index].env, size)

    def frames_per_second(self, index: int) -> float:
        return self._copies[index].env.metadata.get("render_fps") or 30

    def close(self) -> None:
        for copy in self._copies:
            copy.env.close()

    def _new_copy(self, index: int, is_twin: bool = False) -> OneCopy:
        copy = self._build_copy(index, is_twin)
        if self.masks.source is not None:
            self._limit_repeats(copy)
        return copy

    def _begin_masking(self) -> None:
        """A mask may cut any repeat short, so an episode can have as many actions as it has steps."""
        length = self.spec.episode_length
        self.spec = replace(self.spec.with_mask(), episode_length=length and length * action_repeat(self.config))
        for copy in self._copies:
            self._limit_repeats(copy)

    def _limit_repeats(self, copy: OneCopy) -> None:
        from voltrl.envs.wrappers import ActionRepeat

        for layer in layers_of(copy.env):
            if isinstance(layer, ActionRepeat):
                layer.may_repeat = partial(self.masks.still_allow, mask_method(layer))

    def _observed(
        self,
        indices: Sequence[int],
        observations: Sequence[Any],
        infos: Sequence[Mapping[str, Any]],
        steps: Sequence[int],
    ) -> Tree:
        arrays = self._checks.observations(observations, steps)
        if self.masks.source is not None:
            copies = [self._copies[index] for index in indices]
            methods = [None if copy.episode.is_terminated else copy.action_masks for copy in copies]  # it may fail then
            given = list(map(self.masks.given, observations, infos, methods))
            arrays = joined(arrays, self.masks.values.rows(given, steps, [not copy.episode.is_open for copy in copies]))
        for row, index in enumerate(indices):
            self._latest[index] = arrays, row
        return arrays

    def _replay_anew(self, index: int, episode: dict[str, Any], saved: dict[str, Any]) -> Any:
        """Return a new environment that has replayed the episode. The batch itself stays as it is."""
        twin = self._new_copy(index, is_twin=True)
        with setting(self, _copies=[twin], _latest={}):
            twin.prepare_replay(saved)
            self._replay(0, episode)
        return twin.env

    def _replay(self, index: int, saved: dict[str, Any]) -> bool:
        """Play the saved actions again, and return whether they led to the same place in an open episode."""
        mask, copy = torch.arange(len(self)) == index, self._copies[index]
        observation = self.reset(mask, [saved["seed"]], None if saved.get("task") is None else [saved["task"]])
        for action in saved["actions"]:
            observation = self.step(action[None], mask).observation
            if not copy.episode.is_open:
                return False
        return (
            "observation" in saved
            and all(same for _, same in leaves(map_tree(torch.equal, observation, saved["observation"])))
            and copy.episode.total_reward == saved["return"]
        )


def _read_infos(infos: Sequence[dict[str, Any]]) -> list[list[float]]:
    """Return the `success` and the `skipped_repeats` of an `Outcome`."""
    return [[as_number(success_in(info)) for info in infos], [info.get("skipped_repeats", 0) for info in infos]]


def _copies(make: Callable[[int], OneCopy], count: int, name: str) -> list[OneCopy]:
    """The first copy also loads the simulator, so the later ones show how much memory the rest will need."""
    envs, process = [make(0)], psutil.Process()
    before = process.memory_info().rss
    while len(envs) < count:
        envs.append(make(len(envs)))
        if len(envs) % 32 == 0:
            needed = (process.memory_info().rss - before) // (len(envs) - 1) * (count - len(envs))
            fix = "Lower data.num_envs or callbacks.evaluation.num_envs."
            require_memory(needed, f"Making {count:,} copies of {name}", fix)
    return envs
