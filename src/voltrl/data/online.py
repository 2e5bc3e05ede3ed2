"""The DataModules that step environments share this base class."""

import pickle
from collections import ChainMap
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from voltrl.checkpoint.migrations import with_episode_seeds
from voltrl.core import Algorithm, DataModule, EnvConfig, Spec
from voltrl.core.env_config import AnyEnv
from voltrl.core.record import take_rows
from voltrl.core.seeding import episode_seed
from voltrl.data.buffers.scratch import check_fits, new_scratch, remove_scratch
from voltrl.data.buffers.segments import read_file, write_new_file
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
from voltrl.system.memory import require_gpu_memory
from voltrl.training.metrics import Means, Totals

_NOT_EXACT = "The run is no longer bit-identical to an uninterrupted one."
_MOST_BYTES_IN_A_CHECKPOINT = 100_000


class EpisodeMeans(Means):
    """Also takes a value for each of several episodes, on any device, with NaN where an episode has none."""

    def add_each(self, columns: Mapping[str, Tensor]) -> None:
        for name, values in columns.items():
            total, count = self._totals.get(name, (0.0, 0))
            self._totals[name] = total + values.nansum(), count + values.isfinite().sum()  # type: ignore[assignment]

    def totals(self) -> Totals:
        return {name: (total, int(count)) for name, (total, count) in super().totals().items() if count}


class OnlineDataModule(DataModule):
    """Each rank steps its shard of the environments, and saves what it has collected beside the checkpoint."""

    env: EnvConfig
    metrics: EpisodeMeans
    collects = True
    _collector: Collector
    _reserved: tuple[str, ...] = ()
    """The names of the buffer's own columns, which a policy's extras cannot take."""

    def __init__(self, env: AnyEnv, *, num_envs: int, batch_size: int, eval_every: int, seed: int) -> None:
        require(env is not None, "Online learning needs an environment. Set env.id, for example env.id=Pendulum-v1.")
        super().__init__(env, batch_size=batch_size, eval_every=eval_every, seed=seed)
        require(
            not tasks_of(self.env), f"{self.env.id} is a task set, which is learned offline. Set env.id to one task."
        )
        self.num_envs, self.metrics = num_envs, EpisodeMeans()
        self._repeat, self._steps_taken = action_repeat(self.env), 0
        self._saved: list[dict[str, Any]] = []  # each rank's state, which waits until the policy is on its device
        self._has_collector = self._has_statistics = False
        self._final_state: dict[str, Any] | None = None
        self._state_in_files: dict[str, Any] | None = None
        self._envs: BatchedEnv | None = None

    @cached_property
    def spec(self) -> Spec:
        return env_spec(self.env, count=self.num_envs, seed=episode_seed(self.seed, "collection", 0))

    def setup(self, stage: str) -> None:
        """The environments are made before any callback's, so that a simulator that is shared has training's size."""
        super().setup(stage)
        rank, ranks, count = distributed.rank(), distributed.world_size(), self.shard_size("num_envs", self.num_envs)
        self._total_envs, self._env_numbers = count * ranks, np.arange(rank, count * ranks, ranks)
        if stage == "fit" and self._envs is None:
            self._envs = make_envs(self.env, count, is_training=True, seed=episode_seed(self.seed, "collection", rank))
            _check_size(self._envs, count)

    @contextmanager
    def files_in(self, directory: Path) -> Iterator[list[str]]:
        """The state of many environments, or of a long episode, gets a file of its own."""
        names, state = self._write_files(directory), self._episodes_state()
        if len(pickle.dumps(state["envs"])) > _MOST_BYTES_IN_A_CHECKPOINT:
            state = {**state, "envs": write_new_file(directory, "environments", state["envs"])}
            names = [*names, state["envs"]]
        self._state_in_files = state
        try:
            yield names
        finally:
            self._state_in_files = None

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

    @property
    def _in_files(self) -> bool:
        return self._state_in_files is not None

    def _close(self) -> None:
        if self._envs is not None:
            self._envs.close()
        self._envs, self._has_statistics = None, False
        remove_scratch(self.trainer)

    def _write_files(self, directory: Path) -> list[str]:
        raise NotImplementedError

    def _find_room(self, storage: str, size: int, what: str, keys: str) -> None:
        """Choose the `_device` or the `_directory` for a buffer of `size` bytes, on all ranks together."""
        places = {"memory": self._envs and self._envs.device, "device": self.trainer.strategy.root_device}
        self._device, self._directory = places.get(storage) or torch.device("cpu"), new_scratch(self.trainer, storage)
        if self._device.type == "cuda":
            require_gpu_memory(size // distributed.world_size(), self._device, what.capitalize(), keys)
        else:
            check_fits(size // self.trainer.num_nodes, self._directory, what, keys)

    def _episodes_state(self) -> dict[str, Any]:
        self.share_statistics()
        return self._state_in_files or self._final_state or self._collector.state_dict()

    def _make_collector(self, saved: list[dict[str, Any]]) -> None:
        """The episodes of this rank's environments go on if as many ranks `saved` theirs."""
        envs = cast(BatchedEnv, self._envs)

        def seed_of(index: int, episode: int) -> int:
            return episode_seed(self.seed, "collection", self._env_numbers[index], episode)

        policy, extras = self._model.policy(), Extras(self._reserved)
        self._collector = collector = Collector(policy, envs, explore=True, seed_of=seed_of, extras=extras)
        collector.episode_numbers[:] = max((int(state["episode_numbers"].max()) for state in saved), default=-1)
        if len(saved) == distributed.world_size():
            self._restore(with_episode_seeds(self._with_file_read(saved[distributed.rank()]), seed_of))
        elif saved and any((states := [self._with_file_read(state)["envs"] for state in saved])[0].get("copies", ())):
            envs.load_state_dict(_dealt_out(states, self._env_numbers))
        self._has_collector, self._has_statistics, self._final_state = True, any(envs.statistics()), None
        self._hint = WorkerHint(collector, partial(getattr, self.trainer, "global_step", 0))
        if self._has_statistics:
            self.share_statistics()
        elif saved or policy.spec.statistics:  # they came from another task's wrappers
            self._model.set_env_statistics({})

    def _with_file_read(self, state: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(state["envs"], str):
            return state
        return {**state, "envs": read_file(Path(self.trainer.ckpt_path or "").parent / state["envs"])}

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

    def _step(self, mask: np.ndarray | None = None, *, random: bool = False) -> Transition:
        """Step the chosen environments of this rank, and log the episodes that end."""
        self._hint.before_step()
        step = self._collector.step(mask, random=random)
        self._steps_taken += int(np.count_nonzero(step.valid)) * self._repeat
        if step.skipped_repeats is not None and self._repeat > 1:
            self._steps_taken -= int(step.skipped_repeats.sum())
        if self._collector.log:
            self._log(self._collector.log)
        if len(ended := (step.terminated | step.truncated).nonzero()[0]):
            episodes = {"return_mean": take_rows(ended, self._collector.returns)}
            episodes |= {} if step.success is None else {"success": take_rows(ended, step.success)}
            self._log_episodes(episodes, step.step_count[ended], self._collector.envs.episode_infos(ended))
        return step

    def _log(self, numbers: Mapping[str, Any]) -> None:
        self.metrics.add({f"info/{name}": value for name, value in numbers.items()})

    def _log_episodes(self, episodes: dict[str, Tensor], last_steps: np.ndarray, infos: dict[str, Tensor]) -> None:
        lengths = {"length_mean": torch.from_numpy(last_steps + 1.0)}
        self.metrics.add_each(episodes | lengths | {f"info/{name}": values for name, values in infos.items()})

    def _count(self, actions: int) -> None:
        """Add the simulator's steps since the last call, in which all ranks took so many actions. All call this."""
        may_differ = self._repeat > 1 or self._collector.envs.resets_take_a_step
        self.env_steps += distributed.total(self._steps_taken) if may_differ else actions
        self._steps_taken = 0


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
