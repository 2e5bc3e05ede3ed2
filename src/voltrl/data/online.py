"""The DataModules that step environments share this base class."""

import math
from collections import ChainMap
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any, cast

import numpy as np

from voltrl.checkpoint.migrations import with_episode_seeds
from voltrl.core import Algorithm, DataModule, EnvConfig, Spec
from voltrl.core.env_config import AnyEnv
from voltrl.core.seeding import episode_seed
from voltrl.data.buffers.scratch import remove_scratch
from voltrl.data.collector import Collector, Transition
from voltrl.data.extras import Extras
from voltrl.data.worker_hint import WorkerHint
from voltrl.envs import BatchedEnv, env_spec, make_envs
from voltrl.envs.state.hidden import hidden_state_warning
from voltrl.envs.state.statistics import merged
from voltrl.envs.suites.defaults import action_repeat
from voltrl.envs.task_sets import tasks_of
from voltrl.errors import require
from voltrl.system import distributed
from voltrl.system.console import say, say_once

_NOT_EXACT = "The run is no longer bit-identical to an uninterrupted one."


class OnlineDataModule(DataModule):
    """Each rank steps its shard of the environments, and saves what it has collected beside the checkpoint."""

    env: EnvConfig
    collects = True
    _collector: Collector
    _reserved: tuple[str, ...] = ()
    """The names of the buffer's own columns, which a policy's extras cannot take."""

    def __init__(self, env: AnyEnv, *, batch_size: int, eval_every: int, seed: int) -> None:
        require(env is not None, "Online learning needs an environment. Set env.id, for example env.id=Pendulum-v1.")
        super().__init__(env, batch_size=batch_size, eval_every=eval_every, seed=seed)
        require(
            not tasks_of(self.env), f"{self.env.id} is a task set, which is learned offline. Set env.id to one task."
        )
        self._repeat, self._skipped_repeats, self._in_files = action_repeat(self.env), 0, False
        self._saved: list[dict[str, Any]] = []  # each rank's state, which waits until the policy is on its device
        self._has_collector = self._has_statistics = False
        self._final_state: dict[str, Any] | None = None

    @cached_property
    def spec(self) -> Spec:
        return env_spec(self.env)

    @contextmanager
    def files_in(self, directory: Path) -> Iterator[list[str]]:
        names, self._in_files = self._write_files(directory), True
        try:
            yield names
        finally:
            self._in_files = False

    def share_statistics(self) -> None:
        if self._has_collector and self._has_statistics:
            ranks = distributed.gather(self._collector.envs.statistics())
            self._model.set_env_statistics(merged([each for copies in zip(*ranks, strict=True) for each in copies]))

    def teardown(self, stage: str) -> None:
        if self._has_collector and self._final_state is None:
            self._hint.at_the_end()
            self._final_state = self._collector.state_dict()  # a script may save, or go on, after `fit`
        self._close()

    def on_exception(self, exception: BaseException) -> None:
        if self._has_collector and self._final_state is None:
            with suppress(Exception):  # the environments may be what has failed
                self._final_state = self._collector.state_dict()
        self._close()

    @property
    def _model(self) -> Algorithm:
        return cast(Algorithm, self.trainer.lightning_module)

    def _close(self) -> None:
        if self._has_collector:
            self._collector.envs.close()
        self._has_statistics = False
        remove_scratch(self.trainer)

    def _write_files(self, directory: Path) -> list[str]:
        raise NotImplementedError

    def _episodes_state(self) -> dict[str, Any]:
        self.share_statistics()
        return self._final_state or self._collector.state_dict()

    def _make_collector(self, total: int, saved: list[dict[str, Any]], *, keeps_device: bool = False) -> None:
        """Make this rank's shard of `total` environments. Their episodes go on if as many ranks `saved` theirs."""
        rank, ranks = distributed.rank(), distributed.world_size()
        self._env_numbers = np.arange(rank, total, ranks)

        def seed_of(index: int, episode: int) -> int:
            return episode_seed(self.seed, "collection", self._env_numbers[index], episode)

        envs = make_envs(self.env, total // ranks, is_training=True, seed=episode_seed(self.seed, "collection", rank))
        with ExitStack() as on_failure:
            on_failure.enter_context(envs)
            _check_size(envs, total // ranks)
            options: dict[str, Any] = {
                "seed_of": seed_of,
                "extras": Extras(self._reserved),
                "keeps_device": keeps_device,
            }
            self._collector = collector = Collector(self._model.policy(), envs, explore=True, **options)
            collector.episode_numbers[:] = max(
                (each["number"] for state in saved for each in state["episodes"]), default=-1
            )
            if len(saved) == ranks:
                self._restore(with_episode_seeds(saved[rank], seed_of))
            elif saved and "copies" in saved[0]:
                envs.load_state_dict(_dealt_out(saved, self._env_numbers))
            on_failure.pop_all()
        self._has_collector, self._has_statistics, self._final_state = True, any(envs.statistics()), None
        self._hint = WorkerHint(collector, partial(getattr, self.trainer, "global_step", 0))
        if self._has_statistics:
            self.share_statistics()
        elif saved or getattr(self._model.policy().spec, "statistics", None):  # they came from another task's wrappers
            self._model.set_env_statistics({})

    def _restore(self, state: dict[str, Any]) -> None:
        """Bring this rank's episodes back, and say what has not come back on any rank."""
        envs, name = self._collector.envs, self.env.id
        outcome = self._collector.load_state_dict(state), envs.is_restored, dict(envs.hidden_state)
        went_on, are_restored, hidden = zip(*distributed.gather(outcome), strict=True)
        if not all(are_restored):
            say(f"The checkpoint does not hold the state of {name}, so the open episodes restart. {_NOT_EXACT}")
        elif not all(went_on):
            say(f"{name} did not repeat an open episode from its seed and actions, so it is cut short. {_NOT_EXACT}")
        if changes := list(ChainMap(*hidden).values()):
            say(f"Warning: {hidden_state_warning(name, changes)}")

    def _step(self, indices: np.ndarray, *, random: bool = False) -> Transition:
        """Step these environments of this rank, and log the episodes that end. In lockstep, all of them step."""
        collector, envs = self._collector, self._collector.envs
        self._hint.before_step()
        transition = collector.step(np.arange(len(envs)) if envs.in_lockstep else indices, random=random)
        if len(rows := collector.ended_rows):
            ended = transition.indices[rows].tolist()
            for row, index, info in zip(rows, ended, envs.episode_infos(ended), strict=True):
                success = math.nan if transition.success is None else transition.success[row]
                self.metrics.add(
                    {"return_mean": collector.returns[index], "length_mean": collector.step_count[index]}
                    | ({"success": success} if math.isfinite(success) else {})
                    | {f"info/{name}": value for name, value in info.items()}
                )
        if self._repeat > 1 and transition.skipped_repeats is not None:
            self._skipped_repeats += int(transition.skipped_repeats.sum())
        return transition

    def _count(self, actions: int) -> None:
        """Add the simulator's steps for so many actions of all ranks together. Every rank must call this."""
        may_skip = self._repeat > 1 or self._collector.envs.may_wait
        skipped, self._skipped_repeats = distributed.total(self._skipped_repeats) if may_skip else 0, 0
        self.env_steps += actions * self._repeat - skipped


def _check_size(envs: BatchedEnv, count: int) -> None:
    total, workers = len(envs) * distributed.world_size(), envs.config.workers or 0
    require(len(envs) == count, f"{envs.config.id} is a batch of {len(envs)} copies. Set data.num_envs={total}.")
    if workers > count:
        say_once(
            f"Collection uses {count} of the env.workers={workers}, because each needs an environment. Raise "
            "data.num_envs to use more."
        )


def _dealt_out(saved: list[dict[str, Any]], numbers: np.ndarray) -> dict[str, Any]:
    """For another number of ranks: give each environment the lasting state of the one that had its number."""
    copies = [copy for row in zip(*(state["copies"] for state in saved), strict=True) for copy in row]
    ours = [copies[number % len(copies)] for number in numbers]
    lasting = [{key: copy[key] for key in ("draws", "now") if key in copy} for copy in ours]
    return {"episodes": [{} for _ in ours], "copies": lasting}
