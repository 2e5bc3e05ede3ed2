"""`SequentialEnvs` steps Gymnasium environments one after another, in this process."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing, nullcontext, suppress
from dataclasses import replace
from functools import partial
from operator import itemgetter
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
from voltrl.envs.infos import as_columns, as_number, success_in
from voltrl.envs.masks import Masks, joined, mask_method
from voltrl.envs.protocol import BatchedEnv, Chosen, Outcome, with_rows
from voltrl.envs.rendering import draw
from voltrl.envs.replayable import ReplayableEnv
from voltrl.envs.state.hidden import lost_attributes
from voltrl.envs.state.layers import layers_of
from voltrl.envs.state.statistics import Statistics, normalizers_of, statistics_of, use_statistics_in
from voltrl.envs.suites.defaults import action_repeat, suite_of
from voltrl.envs.task_sets import tasks_of
from voltrl.system.memory import require_memory
from voltrl.system.tree import Tree, leaves, map_tree

_UNCHOSEN = 0.0, False, False, dict[str, Any]()
_HAS_INFO_MASK: dict[tuple[str, int], tuple[bool, EnvConfig]] = {}
"""The config is kept with each answer, so that the `id` in its key cannot pass to another object."""


class SequentialEnvs(BatchedEnv):
    """This batch works with any Gymnasium environment. It resumes an episode by replaying its seed and its actions.

    Gymnasium's and TorchRL's batches are not used here, because neither can step only some of its copies.
    `make_envs` describes the arguments.

    Args:
        first: In a worker, the number of its first copy in the whole batch.
        simulators: A function for each copy, which builds its simulator in place of the config.
        has_info_mask: Whether the info has an action mask. By default, a spare copy is reset to find that out.
        is_spare: Nothing will be played in this batch, so its own first copy may be reset for that.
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
        has_info_mask: bool | None = None,
        is_spare: bool = False,
    ) -> None:
        super().__init__(config, count, can_resume=can_resume)
        tasks = tasks_of(config)

        def make(index: int) -> Any:
            if simulators:
                single = EnvFromPython(config.id, make=simulators[index], action_bounds=config.action_bounds)
                return make_env(single, is_training=is_training)
            if tasks:
                from voltrl.envs.task_set_env import TaskSetEnv

                return TaskSetEnv(config.id, tasks, render=render)
            return make_env(config, render=render, is_training=is_training)

        def copy(index: int) -> ReplayableEnv:
            own_seed = episode_seed(seed, "construction", (first or 0) + index)
            generators = OwnGenerators(always=first is not None, is_alone=first is not None and count == 1)
            return ReplayableEnv(
                config.id, partial(make, index), own_seed, can_resume=can_resume, generators=generators
            )

        self._build_copy, self._copies = copy, _copies(copy, count, config.id)
        env = self._copies[0].env
        self.spec = env.task_spec if tasks else env_facts(env, config, is_registered=not simulators)
        self.normalizers = normalizers_of(env, self._copies[0].layers)
        has_method = self._copies[0].action_masks is not None
        self.masks = Masks(config, env.observation_space, env.action_space, has_method=has_method)
        self.masks.look_in(lambda: self._has_info_mask(is_spare) if has_info_mask is None else has_info_mask)
        self._checks = Checks(config.id, self.masks.other_observations, env.action_space)
        self.spec = replace(self.spec, observation=self._checks.spec.observation)
        if self.masks.source is not None:  # a mask may cut any repeat short, so each step may be an action
            length = self.spec.episode_length
            self.spec = replace(self.spec.with_mask(), episode_length=length and length * action_repeat(config))
            for each in self._copies:
                self._limit_repeats(each)
        self._latest = self.spec.blank_observations(count)
        if self.spec.has_mask:
            self._latest[MASK][:] = True

    def reset(self, mask: Chosen, seeds: Iterable[int], tasks: Sequence[int] | None = None) -> Tree:
        indices = (chosen := self._chosen(mask)).nonzero()[0].tolist()
        starts = zip(indices, seeds, [None] * len(indices) if tasks is None else tasks, strict=True)
        observations, infos = zip(*(self._copies[index].reset(seed, task) for index, seed, task in starts), strict=True)
        self._count_reset(chosen)
        return self._observe(indices, observations, [info or {} for info in infos])

    def step(self, actions: Tensor, mask: Chosen | None = None) -> Outcome:
        valid, rows = self._chosen(mask), on_host(actions).numpy().copy()
        if len(rows) != len(valid):
            raise ValueError(f"There are {len(rows)} actions for {len(valid)} copies of {self.config.id}.")
        indices: Any = range(len(valid)) if mask is None else valid.nonzero()[0].tolist()
        sent = self._checks.actions.each(rows)
        if self.masks.source is not None:
            self.masks.check_taken(self._latest[MASK][valid], rows[valid])
        observations, results = [], [_UNCHOSEN] * len(valid)
        for index in indices:
            result = self._copies[index].step(sent[index], rows[index])
            observations.append(result[0])
            results[index] = result[1:]
        rewards, terminated, truncated, infos = zip(*results, strict=True)
        flags = self._count_step(valid, np.array(terminated), np.array(truncated))
        if not sum(map(abs, rewards)) <= LARGEST:  # for a few numbers, Python is quicker than NumPy
            self._checks.rewards(np.array(rewards), self.step_count)
        observation = self._observe(indices, observations, [infos[index] for index in indices])
        return Outcome(observation, torch.from_numpy(np.array(rewards)), *flags, *_read_infos(infos))

    def episode_infos(self, indices: np.ndarray) -> dict[str, Tensor]:
        return as_columns(self.summaries(indices))

    def summaries(self, indices: np.ndarray) -> list[dict[str, float]]:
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
                self._copies[index] = self._build_copy(index)
                if self.masks.source is not None:
                    self._limit_repeats(self._copies[index])

    def state_dict(self) -> dict[str, Any]:
        episodes = [
            {**copy.episode.saved(), "observation": map_tree(torch.from_numpy, self._observation_of(index))}
            if copy.episode.is_open and self.can_resume
            else {}
            for index, copy in enumerate(self._copies)
        ]
        return {"episodes": episodes, "copies": [copy.state_dict() if self.can_resume else {} for copy in self._copies]}

    def load_state_dict(self, state: dict[str, Any]) -> Tree:
        goes_on, hidden = [], dict[str, str]()
        for index, (copy, episode, saved) in enumerate(
            zip(self._copies, state["episodes"], state["copies"], strict=True)
        ):
            copy.prepare_replay(saved)
            played = episode if "actions" in episode else saved.get("ended_episode")
            goes_on.append(played is not None and self._replay(index, played) and played is episode)
            copy.finish_replay(saved, goes_on[-1])
            if played is not None:
                hidden = lost_attributes(saved.get("attributes", {}), copy.env) | hidden
        self.is_running, self.hidden_state = np.array(goes_on), hidden
        return map_tree(torch.from_numpy, self._latest)

    def draw(self, index: int, size: int) -> np.ndarray:
        return draw(self._copies[index].env, size)

    def frames_per_second(self, index: int) -> float:
        return self._copies[index].env.metadata.get("render_fps") or 30

    def close(self) -> None:
        for copy in self._copies:
            copy.env.close()

    def _has_info_mask(self, is_spare: bool) -> bool:
        """Only a reset shows that, and a reset can leave traces. A run's first batch is a spare one, for the spec.

        Offline training may never reset the environment. So a reset that fails is left for the real one to report.
        """
        config = self.config
        key = repr(config.to_dict()), id(getattr(config, "make", None))
        if (is_spare or key not in _HAS_INFO_MASK) and (suite_of(config) is None or config.wrappers):
            spare, _HAS_INFO_MASK[key] = self._copies[0] if is_spare else self._build_copy(0), (False, config)
            with (
                nullcontext() if is_spare else closing(spare.env),
                suppress(*[] if config.action_masks else [Exception]),
            ):
                _HAS_INFO_MASK[key] = MASK in spare.first_info(), config
        return key in _HAS_INFO_MASK and _HAS_INFO_MASK[key][0]

    def _limit_repeats(self, copy: ReplayableEnv) -> None:
        from voltrl.envs.wrappers import ActionRepeat

        for layer in layers_of(copy.env):
            if isinstance(layer, ActionRepeat):
                layer.may_repeat = partial(self.masks.still_allow, mask_method(layer))

    def _observe(self, indices: Sequence[int], observations: Sequence[Any], infos: Sequence[Mapping[str, Any]]) -> Tree:
        """Take the new observations of these copies, and return the latest of all."""
        is_everyone = len(indices) == len(self._copies)
        steps = self.step_count if is_everyone else self.step_count[indices]
        arrays = self._checks.observations(observations, steps)
        if self.masks.source is None:
            self.masks.watch(infos)
        else:
            copies = [self._copies[index] for index in indices]
            methods = [None if copy.episode.is_terminated else copy.action_masks for copy in copies]  # it may fail then
            given = self.masks.parse(list(map(self.masks.given, observations, infos, methods)), len(copies))
            arrays = joined(arrays, self.masks.checked(*given, steps, [not copy.episode.is_open for copy in copies]))
        self._latest = arrays if is_everyone else map_tree(partial(with_rows, indices), self._latest, arrays)
        return map_tree(torch.from_numpy, self._latest)

    def _observation_of(self, index: int) -> Tree:
        return map_tree(itemgetter([index]), self._latest)

    def _replay(self, index: int, saved: dict[str, Any]) -> bool:
        """Play the saved actions again, and return whether they led to the same place in an open episode."""
        copy, actions = self._copies[index], saved["actions"].numpy()
        observation, info = copy.reset(saved["seed"], saved.get("task"))
        for action in actions:
            observation, *_, info = copy.step(self._checks.actions.each(action[None])[0], action)
            if not copy.episode.is_open:
                return False
        self.step_count = with_rows([index], self.step_count, np.array([len(actions)]))
        self._observe([index], [observation], [info or {}])
        if "observation" not in saved or copy.episode.total_reward != saved["return"]:
            return False
        return all(
            same for _, same in leaves(map_tree(np.array_equal, self._observation_of(index), saved["observation"]))
        )


def _read_infos(infos: Sequence[dict[str, Any]]) -> tuple[Tensor | None, Tensor | None]:
    """Return the `success` and the `skipped_repeats` of an `Outcome`."""
    if not any(infos):
        return None, None
    successes, skipped = list(map(success_in, infos)), [info.get("skipped_repeats", 0) for info in infos]
    has_success = any(each is not None for each in successes)
    success = torch.tensor(list(map(as_number, successes)), dtype=torch.float64) if has_success else None
    return success, torch.tensor(skipped) if any(skipped) else None


def _copies(make: Callable[[int], ReplayableEnv], count: int, name: str) -> list[ReplayableEnv]:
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
