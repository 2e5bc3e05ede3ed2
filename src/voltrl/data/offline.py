"""Offline methods learn from an `OfflineDataModule`."""

import copy
import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from voltrl.core import Algorithm, DataModule, EnvConfig, Policy, Spec
from voltrl.core.env_config import AnyEnv
from voltrl.core.record import Window
from voltrl.core.seeding import derive_seed, seed_generators
from voltrl.data.buffers.episode_sampler import EpisodeSampler, Prefetcher
from voltrl.data.buffers.span import Span
from voltrl.data.generated import find_or_generate
from voltrl.data.rewards import Rewards, RewardSettings
from voltrl.datasets.catalog import dataset_env, is_generated
from voltrl.datasets.episodes import Episodes, chunks, step_bytes
from voltrl.datasets.inferred_spaces import infer_spec, require_action_settings
from voltrl.datasets.pipeline import Dataset, Loaded, load, members, name_of
from voltrl.datasets.settings import (
    ActionKind,
    ActionUnits,
    Bounds,
    Columns,
    HeldOutShare,
    Reading,
    Select,
    Storage,
    Terminals,
    Weights,
)
from voltrl.envs import env_spec
from voltrl.errors import UserError, require
from voltrl.limits import DatasetSteps, Horizon
from voltrl.system import distributed
from voltrl.system.console import say
from voltrl.system.tree import leaves, map_tree

AUTO = EnvConfig("auto")

_USUAL_VALIDATION = 0.1
_MOST_VALIDATION_BATCHES = 32
_STEPS_FOR_A_MEMORY = 8
_CHUNK = 4096
_CHUNK_BYTES = 1 << 27


class WindowedDataModule(DataModule):
    n_step = 1

    def window(self) -> Window | None:
        """Return the shape of a sample. None gives single steps."""
        return None

    def span(self) -> Span:
        """Return the steps that a single sample covers. A model that chooses several actions at once has a `chunk`."""
        model = getattr(self.trainer, "lightning_module", None)
        return Span() if self.window() else Span(self.n_step, getattr(model, "chunk", 1))

    def steps_in_batch(self) -> int:
        return self.batch_size * (self.window() or Window()).steps


class OfflineDataModule(WindowedDataModule):
    """Samples a fixed dataset uniformly, with replacement. Each rank draws its own samples from all of it.

    Args:
        dataset: A name, a path, a dict of arrays, a TensorDict or `Episodes`. A list of them is joined.
        env: The environment that gives the spaces and is used for evaluation. By default, the dataset points to it.
            With None, the spaces come from the data.
        columns: Names the key of an array if its usual spellings fail, such as `{"observations": "state"}`.
        episode_length: The time limit that the data was recorded with, if not the environment's.
        terminals: What a flagged end is: a true termination (`terminate`), a time limit (`truncate`), or a termination
            after which the recording goes on (`continue`).
        action_units: Whether the actions are in the environment's units, or `normalized` to [−1, 1].
        actions: Whether whole-number actions are choices (`discrete`) or amounts (`continuous`), if no space says so.
        action_bounds: `[low, high]` of the actions, if no space says so. Each is a number or a list. By default, each
            action value spans its range in the data.
        num_episodes: Keeps only so many episodes.
        select: Which episodes `num_episodes` keeps: the `first`, a `random` subset or the `best`.
        select_seed: Seeds the random subset, in place of the run's seed.
        storage: By default, large data is memory-mapped from a cache on `disk`, and small data is held in `memory`.
        generated_steps: The size of a `-local` dataset, if not its usual one.
        strict: Refuses data that seems to be misread, or not to fit the environment. If False, that gets only a note.
        n_step: A target adds up the rewards of so many actions, or chunks of actions, before it bootstraps.
        weights: Each listed dataset's share of the samples, such as `[3, 1]`. By default, every step is as likely.
        rewards: Changes the rewards that are learned from: `{"sparse_at": X, "scale": A, "shift": B}`, in that order.
        validation: Holds out this share of the episodes, or else the dataset's own validation part if it has one.
            `auto` takes that part, and otherwise a tenth if there is no environment.
    """

    is_held_out = False
    """Whether this is the copy that serves the `held_out` episodes."""

    def __init__(
        self,
        dataset: Dataset | Sequence[Dataset],
        env: AnyEnv | None = AUTO,
        *,
        columns: Columns | None = None,
        episode_length: int | None = None,
        terminals: Terminals | None = None,
        action_units: ActionUnits | None = None,
        actions: ActionKind | None = None,
        action_bounds: Bounds | None = None,
        num_episodes: int | None = None,
        select: Select | None = None,
        select_seed: int | None = None,
        storage: Storage | None = None,
        generated_steps: DatasetSteps | None = None,
        strict: bool = True,
        n_step: Horizon = 1,
        weights: Weights | None = None,
        rewards: RewardSettings | None = None,
        validation: HeldOutShare = 0,
        batch_size: int = 128,
        eval_every: int = 1000,
        seed: int = 0,
    ) -> None:
        self._members = members(dataset)
        self.dataset = name_of(self._members)
        if env in (AUTO, AUTO.id):
            env = dataset_env([member for member in self._members if isinstance(member, str)], default=AUTO)
            require(env != AUTO, f"{self.dataset} does not name its environment. Set env.id, or env.id=null for none.")
        super().__init__(env, batch_size=batch_size, eval_every=eval_every, seed=seed)
        self.generated_steps, self.strict, self.n_step = generated_steps, strict, n_step
        self._reading = Reading(
            columns or {},
            episode_length,
            terminals,
            action_units,
            num_episodes,
            select,
            storage,
            generated_steps,
            select_seed,
            actions,
            action_bounds,
            env_id=self.env.id if self.env else None,
            weights=weights,
            validation=validation,
        )
        self.changed_rewards = Rewards.of(rewards)
        self._prefetcher: Prefetcher | None = None
        self._owner = self.env.id if self.env else ""  # whose spaces the data is fitted to

    def bootstraps(self) -> bool:
        """Whether the loss reads next observations. If so, steps for which the file lacks one are left out."""
        return True

    def extras(self) -> dict[str, np.ndarray]:
        """Return extra keys for the batches, with one value for each step of `episodes`. See `Episodes.per_step`."""
        return {}

    @cached_property
    def spec(self) -> Spec:
        if self._task[0] is None and type(self).episodes is not OfflineDataModule.episodes:  # a subclass edits them
            return infer_spec(self.episodes, self._reading)[0]
        return self._task[0] or self._fitted[1]

    @cached_property
    def episodes(self) -> Episodes:
        """The dataset, checked against the environment. The first use may download, generate or convert it."""
        episodes, is_resumed = self._fitted[0], getattr(self.trainer, "ckpt_path", None) is not None
        require(
            not episodes.questions or not self.strict or is_resumed,  # its checksum shows that the data is the same
            "\n".join([f"{self.dataset} may not be read as it was meant.", *episodes.questions]),
        )
        return episodes.noting(*episodes.questions)

    @cached_property
    def held_out(self) -> Self | None:
        """A copy of this DataModule with the held-out episodes, so a subclass's windows and extras apply to them."""
        if self.is_held_out or self._loaded.held_out is None:
            return None
        spec, twin = self.spec, copy.copy(self)
        twin._forget_data()
        loaded = self._loaded._replace(episodes=self._loaded.held_out)
        vars(twin).update(_loaded=loaded, _task=(self._fitted[1], None), spec=spec, is_held_out=True, strict=False)
        return twin

    @cached_property
    def _loaded(self) -> Loaded:
        usual_share = _USUAL_VALIDATION if self.env is None else 0
        return load(self._members, self._reading, find_or_generate, *self._task, self.seed, usual_share)

    @cached_property
    def _fitted(self) -> tuple[Episodes, Spec]:
        episodes, spec = self._loaded.fitted(self.dataset, self._task[0], self._owner, self.env)
        episodes = self.changed_rewards.applied_to(episodes)
        if episodes.store.entry is not None:  # fill the shared cache before a subclass can change its own view
            _ = episodes.returns, episodes.checksum()
        return episodes, spec

    def features(self) -> Iterator[Tensor]:
        """Yield `spec.features` of every step's observation, a few thousand at a time."""
        for start in range(0, self.episodes.steps, _CHUNK):
            rows = self.episodes.take(("observations",), slice(start, start + _CHUNK))["observations"]
            yield self.spec.features(map_tree(torch.tensor, self.spec.encode_observation(rows)))

    def observations(self, parts: Collection[str]) -> Iterator[dict[str, Tensor]]:
        """Yield these `spec.parts` of every step's observation, encoded, a few thousand at a time. No other is read."""
        stored = dict(leaves(self.episodes.observations))
        arrays = {path: stored[path] for path in parts}
        encoders = {path: self.episodes.part_encoder(self.spec, path) for path in parts}
        size = min(_CHUNK, max(1, _CHUNK_BYTES // max(1, step_bytes(arrays))))
        for start in range(0, self.episodes.steps, size):
            yield {path: torch.tensor(encoders[path](array[start : start + size])) for path, array in arrays.items()}

    def read_for(self, spec: Spec) -> bool:
        """Read the data in a model's spaces, if they are not ours and the data fits them. Return whether it did so.

        Weights keep the spaces that they were trained in, and those may come from other data or an earlier release.
        """
        with suppress(UserError):
            if spec == self.spec:
                return False
        require_action_settings(spec.action, self._reading, "the model has")
        usual, time_limit = dict(vars(self)), self._task[1]
        self._forget_data()
        vars(self).update(spec=spec, _task=(spec, time_limit), _owner="the model")
        if self.env is None and self._reading.action_bounds is None:  # there are no bounds to scale the actions to
            self._reading = replace(self._reading, action_units="env")
        try:
            _ = self.episodes
        except UserError:
            vars(self).clear()
            vars(self).update(usual)
            return False
        say(f"{self.dataset}: It is read in the spaces that the model was built for: {spec}.")
        return True

    @cached_property
    def _task(self) -> tuple[Spec | None, int | None]:
        """The environment's spaces and time limit."""
        if self.env is None:
            return None, None
        spec = env_spec(self.env)
        return spec, spec.episode_length

    @property
    def data_return(self) -> float:
        """That of the rewards as they were recorded, before any episodes were split off."""
        parts = [self.episodes, *([self.held_out.episodes] if self.held_out and self._loaded.is_split else [])]
        returns = [part.returns if part.recorded_returns is None else part.recorded_returns for part in parts]
        return float(np.concatenate(returns).mean())

    def summary(self) -> str:
        origin = " (generated here, not D4RL's or another paper's)" if any(map(is_generated, self._members)) else ""
        size = f"{self.episodes.steps:,} steps in {len(self.episodes.lengths):,} episodes"
        if self.held_out:
            size += f" and {len(self.held_out.episodes.lengths):,} held out"
        return f"{self.dataset}{origin}: {size}, mean return {self.data_return:.1f}"

    def prepare_data(self) -> None:
        """Load the data here, where the other ranks wait without a time limit, because a conversion may be slow."""
        self._follow_the_model()
        for note in self.episodes.notes:
            say(f"{self.dataset}: {note}")

    def require_unwrapped_rewards(self) -> None:
        """A run that learns from the environment's rewards too must not change only those."""
        wrappers = [str(each["entry_point"]).rpartition(":")[2] for each in (self.env and self.env.wrappers) or ()]
        shapers = ", ".join(name for name in wrappers if "Reward" in name)
        require(
            not (shapers and self.strict),
            f"{shapers} changes the environment's rewards, and not those of {self.dataset}. A critic cannot learn from "
            "both.\nRemove it from env.wrappers. If the data was recorded with it, set data.strict=false.",
        )

    def setup(self, stage: str) -> None:
        super().setup(stage)
        require(
            self.n_step == 1 or (self.bootstraps() and self.window() is None),
            f"data.n_step has no effect with {type(self).__name__}. Leave it out. Q-Transformer has model.n_step.",
        )
        self._follow_the_model()
        self.replay = self.sampler()
        if isinstance(model := getattr(self.trainer, "lightning_module", None), Algorithm):
            model.measure_dataset(self)

    def sampler(self) -> EpisodeSampler:
        options: dict[str, Any] = {"bootstraps": self.bootstraps(), "span": self.span()}
        return EpisodeSampler(self.episodes, self.spec, self.window(), self.extras(), **options)

    def validation_batches(self) -> "_ValidationBatches":
        """Return batches that cover the held-out episodes about once, up to a limit. They are the same each time."""
        held_out = self.held_out
        assert held_out is not None
        held_out.trainer, held_out.rank_batch_size = self.trainer, math.ceil(self.batch_size / distributed.world_size())
        held_out.replay = held_out.sampler()
        count = math.ceil(held_out.episodes.steps / self.steps_in_batch())
        return _ValidationBatches(held_out, min(count, _MOST_VALIDATION_BATCHES))

    def steps_to_imitate(self, policy: Policy) -> TensorDict:
        """Draw about a batch of steps, as windows `[B, T]`. For a policy with a memory, T is more than 1."""
        steps = _STEPS_FOR_A_MEMORY if len(policy.initial_state(1).keys()) else 1
        sampler = EpisodeSampler(self.episodes, self.spec, Window(after=steps - 1), bootstraps=False)
        return sampler.sample(math.ceil(self.rank_batch_size / steps))

    def next_batch(self) -> TensorDict:
        if self.is_held_out or not self.episodes.store.on_disk or not isinstance(self.replay, EpisodeSampler):
            return self.replay.sample(self.rank_batch_size)
        if self._prefetcher is None:
            self._prefetcher = Prefetcher(
                lambda generator: self.replay.sample(self.rank_batch_size, generator),
                lambda update: derive_seed(*self.random_stream(update)),
            )
        return self._prefetcher.batch(self.trainer.global_step)

    def teardown(self, stage: str) -> None:
        if self._prefetcher is not None:
            self._prefetcher.close()
            self._prefetcher = None

    def on_exception(self, exception: BaseException) -> None:
        self.teardown("fit")

    def state_dict(self) -> dict[str, Any]:
        return {"checksum": self._checksum, "terminations": self._terminations}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        require(
            state_dict["checksum"] == self._checksum,
            f"data.dataset={self.dataset} is not the data that this run was trained on: its content differs.\n"
            "Use the original file, or start a new run from these weights with init_from=. If the file is the same, "
            "say where its episodes ended, with data.episode_length=N or +data.columns.timeouts=null.",
        )
        require(
            state_dict.get("terminations", self._terminations) == self._terminations,
            f"This run was trained with other terminations in {self.dataset}. Set data.terminals back.",
        )

    def _follow_the_model(self) -> None:
        model = getattr(self.trainer, "lightning_module", None)
        if isinstance(spec := getattr(model, "spec", None), Spec):
            self.read_for(spec)

    def _forget_data(self) -> None:
        for name in ("episodes", "held_out", "_loaded", "_fitted", "_checksum"):
            vars(self).pop(name, None)

    @cached_property
    def _checksum(self) -> int:
        return self.episodes.checksum()

    @cached_property
    def _terminations(self) -> int:
        within = [] if self.episodes.terminals is None else chunks(self.episodes.terminals)
        return int(self.episodes.terminated.sum()) + sum(int(rows.sum()) for rows in within)


class _ValidationBatches:
    def __init__(self, data: OfflineDataModule, count: int) -> None:
        self._data, self._count = data, count

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[TensorDict]:
        for number in range(self._count):
            seed_generators(0, "validation", number, distributed.rank())  # so the losses' own noise repeats too
            yield self._data.next_batch()
