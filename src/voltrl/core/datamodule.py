"""Every LightningDataModule builds on `DataModule`. It owns the data and the schedule."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import pytorch_lightning as pl
import torch
from tensordict import TensorDict

from voltrl.core.env_config import AnyEnv, EnvConfig
from voltrl.core.record import to_device
from voltrl.core.seeding import seed_generators
from voltrl.core.spec import Spec
from voltrl.limits import BatchSize, PositiveInt
from voltrl.system import distributed
from voltrl.system.arguments import check_arguments
from voltrl.system.console import say
from voltrl.training.metrics import Means


class DataModule(pl.LightningDataModule):
    """A subclass writes `spec`, `next_batch` and `summary`, and keeps whatever changes in `state_dict`.

    Args:
        env: The task's environment, if it has one: an id, an `EnvConfig`, an instance, or a function that makes one.
        batch_size: The size of a batch, summed over devices.
        eval_every: The number of updates between two evaluations. That is one of Lightning's epochs.
        seed: Decides every random draw after the model is built.
    """

    trainer: pl.Trainer
    refused_settings: tuple[str, ...] = ()
    """These keys are arguments that it takes from a base class, and cannot follow. `--help` leaves them out."""
    collects = False
    """Whether new data comes in while the model trains."""
    held_out: Any = None
    """A DataModule of the episodes that are kept out of training, if there are any. They give the `val/` metrics."""
    batches_per_update = 1
    """This follows the Trainer's `accumulate_grad_batches`. `rank_batch_size` counts the samples of all of them."""
    overfit_batches = 0
    """This follows the Trainer's setting. If it is not 0, the same few batches come round again and again."""
    changed_rewards: Any = staticmethod(lambda rewards: rewards)
    """Maps the task's rewards to those in a batch."""
    constructor_arguments: dict[str, Any]
    """A report tells the runs of a script apart by these."""

    def __new__(cls, *arguments: Any, **keywords: Any) -> Self:
        self = super().__new__(cls)
        names = list(inspect.signature(cls.__init__).parameters)[1:]
        self.constructor_arguments = dict(zip(names, arguments, strict=False)) | keywords
        return self

    def __init__(self, env: AnyEnv | None, *, batch_size: BatchSize, eval_every: PositiveInt, seed: int) -> None:
        super().__init__()
        check_arguments(self, "data.")
        self.env = None if env is None else EnvConfig.of(env)
        self.batch_size = batch_size
        self.eval_every = eval_every
        self.seed = seed
        self.env_steps = 0
        self.metrics = Means()
        self.instead_of_batch: Callable[[], None] | None = None
        """If this is set, the loader calls it once and ends the epoch."""

    @property
    def spec(self) -> Spec:
        """The spec is known before `setup`, so that the model can be built first."""
        raise NotImplementedError

    @property
    def total_updates(self) -> int | None:
        """The length of the whole run, if it has an end."""
        limits = [self.trainer.max_steps, (self.trainer.max_epochs or -1) * self.eval_every]
        return min((limit for limit in limits if limit >= 0), default=None)

    @property
    def data_return(self) -> float | None:
        """The mean return of the dataset, if there is one."""
        return None

    def summary(self) -> str:
        """Return one line about the data, which is printed when a run starts."""
        raise NotImplementedError

    def next_batch(self) -> TensorDict:
        """Return this rank's shard of the batch for update `trainer.global_step + 1`: `rank_batch_size` samples."""
        raise NotImplementedError

    def steps_in_batch(self) -> int:
        """Count every step of a batch, on all ranks."""
        return self.batch_size

    def after_update(self, outputs: Any) -> None:
        """Receive the dict that `training_step` returned for the latest batch, before any checkpoint is saved."""

    def share_statistics(self) -> None:
        """Give the model what the environments' wrappers have learned. Every rank calls this before an evaluation."""

    def set_batches_per_update(self, batches: int) -> None:
        """Prepare for updates that each take this many batches. It is called before `setup`."""
        self.batches_per_update = batches

    @contextmanager
    def files_in(self, directory: Path) -> Iterator[list[str]]:
        """Write what is too large for a checkpoint to `directory`, and yield this rank's files, relative to it.

        Within the block, `state_dict` refers to those files. Outside it, `state_dict` holds everything itself.
        """
        yield []

    def setup(self, stage: str) -> None:
        self.rank_batch_size = self.shard_size("batch_size", self.batch_size) * self.batches_per_update

    def shard_size(self, name: str, total: int) -> int:
        """Divide the setting `data.NAME` evenly among the ranks, and say so if that rounds it up."""
        ranks = distributed.world_size()
        size = math.ceil(total / ranks)
        if size * ranks != total:
            say(f"data.{name} is rounded up from {total} to {size * ranks}, to split evenly over {ranks} devices.")
        return size

    def random_stream(self, updates: int) -> tuple[int | str, ...]:
        """Name the random stream that this rank draws its batch from, after this many updates."""
        return (
            self.seed,
            "update",
            updates % self.overfit_batches if self.overfit_batches else updates,
            distributed.rank(),
        )

    def train_dataloader(self) -> _Batches:
        return _Batches(self)

    def transfer_batch_to_device(self, batch: TensorDict, device: torch.device, dataloader_idx: int) -> TensorDict:
        return batch if device.type == "cpu" else batch.apply(lambda t: to_device(t, device), filter_empty=False)


class _Batches:
    """This endless stream has an epoch's length, and no position of its own.

    Without `__len__`, Lightning would fetch one batch ahead, and so collect with stale weights.
    """

    def __init__(self, data: DataModule) -> None:
        self._data = data

    def __len__(self) -> int:
        return self._data.eval_every

    def __iter__(self) -> _Batches:
        return self

    def __next__(self) -> TensorDict:
        data, updates = self._data, self._data.trainer.global_step
        if (instead := data.instead_of_batch) is not None:
            data.instead_of_batch = None
            instead()
            raise StopIteration
        seed_generators(*data.random_stream(updates))
        batch = data.next_batch()
        if data.overfit_batches:  # the batches repeat, but the model's own noise must not
            seed_generators(*data.random_stream(updates), updates)
        return batch

    def state_dict(self) -> dict[str, Any]:
        """There is nothing to save, but Lightning warns when it resumes a loader that lacks these two methods."""
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass
