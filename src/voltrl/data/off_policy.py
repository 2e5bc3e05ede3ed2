"""Off-policy methods learn online from a `ReplayDataModule`."""

import fractions
import math
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import torch
from tensordict import TensorDict

from voltrl.core.env_config import AnyEnv
from voltrl.core.record import Window
from voltrl.data.buffers.replay import RESERVED, Replay, Rows, row_bytes
from voltrl.data.buffers.resharding import reshard
from voltrl.data.buffers.segments import SavedReplay
from voltrl.data.extras import Extras
from voltrl.data.offline import OfflineDataModule, WindowedDataModule
from voltrl.data.online import OnlineDataModule
from voltrl.data.replay_options import ReplayOptions, Sampling
from voltrl.data.rewards import Rewards, RewardSettings
from voltrl.datasets.episodes import CHUNK_BYTES, step_bytes
from voltrl.datasets.pipeline import Dataset
from voltrl.datasets.settings import ActionUnits, Columns, Select, Terminals, Weights
from voltrl.errors import UserError, require
from voltrl.limits import DatasetSteps, Fraction, Horizon, Limit, NonNegativeInt, NumEnvs, PositiveInt, UpdatesPerStep
from voltrl.system import distributed
from voltrl.system.console import format_bytes, say


class ReplayDataModule(OnlineDataModule, WindowedDataModule):
    """Before each update, collects the steps that are due with the current policy, then samples the replay.

    All amounts are summed over ranks. Each rank has its own shard of the environments and its own replay.

    Args:
        env_steps: Ends the run after exactly this many of the simulator's steps, in whole actions if those repeat. A
            repeat that an episode's end cuts short counts for the steps that it took, here and in the schedule.
        num_envs: The number of environments that are stepped together, summed over devices.
        warmup_steps: The number of actions before the first update. They are uniformly random. It is rounded up to
            whole rounds of all environments, and to enough of those for a window.
        warmup_updates: The number of updates on the warm-up's data alone.
        updates_per_step: The number of updates for each action after the warm-up. It may be a fraction.
        burst: So many updates are made together, with no collection between them.
        capacity: The number of rows in the replay. An episode takes one more row than it has steps.
        storage: Where the replay lives: in the `memory` of the simulator's device, in the `host`'s RAM, in files on
            `disk` in the run's folder, or on the learner's `device`.
        random_warmup: If False, the policy plays the warm-up. None leaves that to the class.
        n_step: A target adds up so many rewards before it bootstraps.
        prioritized: Draws steps with large TD errors more often.
        priority_exponent: With priorities, a step's chance is in proportion to its last TD error raised to this.
        importance_exponent: With priorities, the exponent of the importance weights rises from this to 1.
        her: Uses hindsight goals. The environment needs a `compute_reward` method.
        her_fraction: With hindsight goals, this share of a batch gets a goal that its episode reached later.
        her_keeps_ends: Says that no goal ends an episode, for an environment that lacks `compute_terminated`.
        dataset: A dataset whose episodes are in the replay from the start. They count towards neither the budget nor
            the warm-up.
        weights: Each listed dataset's share of the samples that come from `dataset`, if that is kept beside the replay.
        rewards: Changes the rewards that are learned from, as in `OfflineDataModule`. Returns are logged as they were.
        strict: Refuses a dataset that seems to be misread.
    """

    random_warmup = True
    """Whether the warm-up's actions are uniformly random, or else the untrained policy's."""
    prefills = True
    """Whether the dataset goes into the replay."""
    learns_from_rewards = True
    """If so, the environment must not have a reward wrapper that the dataset lacks."""
    refused_settings: tuple[str, ...] = ("data.weights",)
    _reserved = RESERVED

    def __init__(
        self,
        env: AnyEnv,
        *,
        env_steps: PositiveInt | None = None,
        num_envs: NumEnvs = 1,
        warmup_steps: Annotated[NonNegativeInt, Limit(10**9)] = 1000,
        warmup_updates: NonNegativeInt = 0,
        updates_per_step: UpdatesPerStep = 1.0,
        burst: Annotated[PositiveInt, Limit(10**6)] = 1,
        capacity: PositiveInt = 1_000_000,
        storage: Literal["memory", "host", "disk", "device"] = "memory",
        batch_size: int = 256,
        eval_every: int = 1000,
        seed: int = 0,
        random_warmup: bool | None = None,
        n_step: Horizon = 1,
        prioritized: bool = False,
        priority_exponent: Fraction = 0.6,
        importance_exponent: Fraction = 0.4,
        her: bool = False,
        her_fraction: Fraction = 0.8,
        her_keeps_ends: bool = False,
        dataset: Dataset | Sequence[Dataset] | None = None,
        columns: Columns | None = None,
        episode_length: int | None = None,
        terminals: Terminals | None = None,
        action_units: ActionUnits | None = None,
        num_episodes: int | None = None,
        select: Select | None = None,
        select_seed: int | None = None,
        generated_steps: DatasetSteps | None = None,
        weights: Weights | None = None,
        rewards: RewardSettings | None = None,
        strict: bool = True,
    ) -> None:
        super().__init__(env, num_envs=num_envs, batch_size=batch_size, eval_every=eval_every, seed=seed)
        self.budget = None if env_steps is None else env_steps // self._repeat  # in actions, as all counts here
        self.warmup_steps, self.warmup_updates = warmup_steps, warmup_updates
        self.updates_per_step = fractions.Fraction(updates_per_step).limit_denominator(100_000)
        self.burst, self.capacity, self.storage, self.n_step = burst, capacity, storage, n_step
        if random_warmup is not None:
            self.random_warmup = random_warmup
        options = ReplayOptions(
            n_step, prioritized, priority_exponent, importance_exponent, her, her_fraction, her_keeps_ends
        )
        self._sampling = Sampling(options, type(self).__name__)
        reading: dict[str, Any] = {"columns": columns, "episode_length": episode_length, "terminals": terminals}
        reading |= {"action_units": action_units, "num_episodes": num_episodes, "select": select}
        reading |= {"generated_steps": generated_steps, "select_seed": select_seed, "seed": seed, "strict": strict}
        reading |= {"weights": weights, "rewards": rewards}
        self.changed_rewards = Rewards.of(rewards)
        require(
            not (self.changed_rewards and her), "data.her computes its own rewards, so data.rewards cannot change them."
        )
        require(not (weights and self.prefills), "A replay draws every step alike, so leave out data.weights.")
        self.offline = None if dataset is None else OfflineDataModule(dataset, self.env, **reading)
        self._blank_state: Rows = {}
        self._check_budget()

    def stored_state(self, state: TensorDict) -> Rows:
        """What the replay keeps, with each observation, of the policy's state after it. By default, nothing."""
        return {}

    def after_rows(self, rows: Rows) -> None:
        """Gets the rows that collection has just added: either first rows, or one step of each environment."""

    @property
    def total_updates(self) -> int | None:
        limits = [super().total_updates, None if self.budget is None else self._updates_within(self.budget)]
        return min((limit for limit in limits if limit is not None), default=None)

    def summary(self) -> str:
        size = format_bytes(self.capacity * row_bytes(self.spec, self._blank_state))
        replay = f"replay of {self.capacity:,} rows ({size} in {self.storage})"
        return f"{self._total_envs} × {self.env.id}, {replay}{self._sampling.summary()}"

    def prepare_data(self) -> None:
        """Lightning lets the other ranks wait for this without a time limit, which a download may need."""
        if self.offline is not None and self.trainer.ckpt_path is None:  # a resumed replay holds the dataset already
            with suppress(UserError):  # `fit(ckpt_path=…)` does not show yet. If the data is needed, this raises again.
                self.offline.prepare_data()

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if self.offline is not None and self.learns_from_rewards and self.trainer.ckpt_path is None:
            self.offline.require_unwrapped_rewards()
        self._fit_to_the_environments()
        self._sampling.require_single_steps(self.window() is None)
        self._blank_state = self.stored_state(self._model.policy().initial_state(1))
        size = self.capacity * row_bytes(self.spec, self._blank_state)
        self._find_room(self.storage, size, "the full replay", "data.capacity")
        if getattr(self.spec.action, "is_unbounded", False):
            say(
                f"{self.env.id} has unbounded actions, and the policy keeps them within ±1. "
                "env.action_bounds=[LOW,HIGH] gives it another range."
            )

    def train_dataloader(self) -> Any:
        saved, self._saved = self._saved, []
        if saved or not self._has_collector or self.trainer.global_step == 0:
            self._make_replay([rank["replay"] for rank in saved])
            self._sampling.start(self.replay, self.env, self.spec, self.span().chunk, saved)
            self._resume([rank["collector"] for rank in saved])
        else:  # the same trainer is going on
            priorities = distributed.gather(self._sampling.state_dict())
            self._sampling.start(self.replay, self.env, self.spec, self.span().chunk, priorities)
            self._resume(distributed.gather(self._collector_state()))
        self._expect_extras()
        return super().train_dataloader()

    def next_batch(self) -> TensorDict:
        self.collect()
        return self.sample_replay(self.rank_batch_size)

    def sample_replay(self, count: int) -> TensorDict:
        """Draw from the replay, as `n_step`, `prioritized` and `her` say."""
        return self._sampling.sample(self.replay, count, self.trainer.global_step + 1, self._model.total_updates)

    def after_update(self, outputs: Any) -> None:
        self._sampling.after_update(outputs)

    def on_exception(self, exception: BaseException) -> None:
        super().on_exception(exception)
        self._sampling.explain(exception)

    def collect(self) -> None:
        """Take the steps that are due before the next update."""
        update = self.trainer.global_step + 1
        due = self._due_before(update)
        if self.budget is not None:
            if update >= self._updates_within(self.budget):
                due, self.trainer.should_stop = self.budget, True
            due = min(due, self.budget)
        self._collect_until(due)

    def state_dict(self) -> dict[str, Any]:
        ours = {"replay": self._files.state_dict(in_files=self._in_files), "collector": self._collector_state()}
        ours |= self._sampling.state_dict()
        return {"env_steps": self.env_steps, "ranks": distributed.gather(ours)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.env_steps, self._saved = state_dict["env_steps"], state_dict["ranks"]

    def _close(self) -> None:
        self._sampling.close()
        super()._close()

    def _write_files(self, directory: Path) -> list[str]:
        return self._files.save(directory)

    def _check_budget(self) -> None:
        repeats = f" actions of {self._repeat} steps each" if self._repeat > 1 else ""
        require(
            self.budget is None or (self.budget >= self.warmup_steps and self._updates_within(self.budget) > 0),
            f"env_steps={(self.budget or 0) * self._repeat} ends the run before its first update, as "
            f"data.warmup_steps={self.warmup_steps}{repeats}.\nRaise env_steps, or lower data.warmup_steps.",
        )

    def _fit_to_the_environments(self) -> None:
        """Each environment needs a window's steps before the first update, and room for them in the replay."""
        count, window = self._total_envs, self.window() or Window()
        steps, rows = count * window.length, count * max(4, window.steps + 1)
        needs = [f"data.capacity={rows} or more"] if self.capacity < rows else []
        needs += [f"env_steps={steps * self._repeat} or more"] if (self.budget or math.inf) < steps else []
        require(not needs, f"{count:,} environments need {' and '.join(needs)}. Or lower data.num_envs.")
        if self._due_before(1) <= steps - count > 0 and not (self.offline and self.prefills):
            say(f"data.warmup_steps is raised from {self.warmup_steps:,} to {steps:,}, so that each copy has a window.")
            self.warmup_steps = steps
            self._check_budget()

    def _expect_extras(self) -> None:
        """If an update may come before the policy's first step on some rank, ask it now which outputs it has."""
        is_early = self.env_steps < (self.warmup_steps + self._total_envs) * self._repeat
        if is_early and (self.warmup_updates or self.warmup_steps % self._total_envs):
            with self.trainer.precision_plugin.forward_context():
                self.replay.expect(Extras(self._reserved).example(self._model.policy(), len(self._env_numbers)))

    def _due_before(self, update: int) -> int:
        bursts = math.ceil(max(0, update - self.warmup_updates) / self.burst)
        updates, actions = self.updates_per_step.as_integer_ratio()
        return self.warmup_steps + math.ceil(bursts * self.burst * actions / updates)

    def _updates_within(self, actions: int) -> int:
        ratio = self.updates_per_step
        return self.warmup_updates + (actions - self.warmup_steps) * ratio.numerator // ratio.denominator

    def _collect_until(self, due: int) -> None:
        """Step all environments until the simulator has taken the steps of `due` actions, within the budget."""
        with self.trainer.precision_plugin.forward_context():
            while (taken := math.ceil(self.env_steps / self._repeat)) < due:
                count = self._total_envs if self.budget is None else min(self._total_envs, self.budget - taken)
                mask = None if count == self._total_envs else self._env_numbers < count
                if mask is None or mask.any():
                    self._step_and_store(mask, random=self.random_warmup and taken < self.warmup_steps)
                self._count(count)

    def _step_and_store(self, mask: np.ndarray | None, *, random: bool) -> None:
        if self._collector.envs.steps_lost:  # the next steps will not follow the stored ones
            self.replay.last_rows[:] = -1
        step = self._step(mask, random=random)
        if self.changed_rewards:
            step = step._replace(reward=self.changed_rewards(step.reward))
        states = self.stored_state(self._collector.state) if self.replay.blank_state and not random else {}
        for rows in self.replay.add(step, states, self.spec):
            self.after_rows(rows)

    def _collector_state(self) -> dict[str, Any]:
        return {**self._episodes_state(), "last_rows": torch.tensor(self.replay.last_rows)}

    def _resume(self, saved: list[dict[str, Any]]) -> None:
        """Make the collector from the states that the ranks saved. A new run has none."""
        self.env_steps = self.env_steps if saved else 0
        self._make_collector(saved)
        self.replay.last_rows = np.full(len(self._env_numbers), -1)
        if len(saved) == distributed.world_size():
            self.replay.last_rows[:] = saved[distributed.rank()]["last_rows"]

    def _make_replay(self, saved: list[dict[str, Any]]) -> None:
        """This rank's replay: new, as it was saved, or its shard of what another number of ranks saved."""
        rank, ranks = distributed.rank(), distributed.world_size()
        source = Path(self.trainer.ckpt_path or "").parent
        capacity, size = math.ceil(self.capacity / ranks), row_bytes(self.spec, self._blank_state)
        new_replay = partial(
            Replay, window=self.window(), directory=self._directory, blank_state=self._blank_state, device=self._device
        )
        if len(saved) == ranks:
            self.replay = new_replay(saved[rank]["capacity"], first_row=saved[rank]["oldest"])
            self._files = SavedReplay(self.replay, size)
            self._files.restore(saved[rank], source)
            return
        count, chunks = reshard(saved, source, rank, ranks, size) if saved else (0, iter(()))
        # Whole episodes do not divide evenly, and none is dropped.
        self.replay = new_replay(max(capacity, count))
        self._files = SavedReplay(self.replay, size)
        for rows in chunks:
            self.replay.append_episodes(rows)
        if self.offline is not None and self.prefills and not saved:
            prefill(self.replay, self.offline)


def prefill(replay: Replay, dataset: OfflineDataModule) -> None:
    """Append this rank's shard of the episodes. With fewer episodes than ranks, some ranks hold the same one."""
    episodes, rank, ranks = dataset.episodes, distributed.rank(), distributed.world_size()
    count = len(episodes.lengths)
    firsts = [count * number // ranks for number in range(ranks + 1)]
    shards = [episodes.part(firsts[number], max(firsts[number + 1], firsts[number] + 1)) for number in range(ranks)]
    needed = max(shard.steps + len(shard.lengths) for shard in shards)
    require(
        needed <= replay.capacity,
        f"{dataset.dataset} does not fit the replay.\n"
        f"Set data.capacity={needed * ranks} or more, or keep fewer episodes with data.num_episodes.",
    )
    for part in shards[rank].parts(max(1, CHUNK_BYTES // step_bytes(episodes.observations))):
        rows = part.to_rows(dataset.spec)
        rows.pop("task", None)
        replay.append_episodes(rows)
    say(f"The replay starts with {dataset.summary()}.")
