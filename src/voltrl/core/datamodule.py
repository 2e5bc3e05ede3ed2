"""The base of every LightningDataModule. It owns the data and the schedule."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from tensordict import TensorDict

from voltrl.core import distributed
from voltrl.core.console import say
from voltrl.core.metrics import Means
from voltrl.core.record import to_device
from voltrl.core.seeding import seed_generators
from voltrl.core.spec import EnvConfig, Spec
from voltrl.errors import require_positive
from voltrl.limits import require_sizes


class DataModule(pl.LightningDataModule):
    """Subclasses give `spec`, `next_batch` and `summary`, and keep what changes in `state_dict`.

    Args:
        env: The task's environment, if it has one.
        batch_size: Summed over ranks.
        eval_every: Updates in an epoch. Evaluation follows each epoch.
        seed: Decides every random draw after the model is built.
    """

    trainer: pl.Trainer

    def __init__(self, env: EnvConfig | str | None, *, batch_size: int, eval_every: int, seed: int) -> None:
        super().__init__()
        require_sizes("data", batch_size=batch_size)
        require_positive(eval_every=eval_every)
        self.env = None if env is None else EnvConfig.of(env)
        self.batch_size = batch_size
        self.eval_every = eval_every
        self.seed = seed
        self.env_steps = 0
        self.metrics = Means()
        self.instead_of_batch: Callable[[], None] | None = None
        """If set, the loader calls this once and ends the epoch."""

    @property
    def spec(self) -> Spec:
        """Known before `setup`, so that the model can be built first."""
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
        """One line on the data, for the start of a run."""
        raise NotImplementedError

    def next_batch(self) -> TensorDict:
        """This rank's share of the batch for update `trainer.global_step + 1`."""
        raise NotImplementedError

    def steps_in_batch(self) -> int:
        """Summed over ranks, with every step of a window counted. It is known after `setup`."""
        return self.batch_size

    def after_update(self, outputs: Any) -> None:
        """Gets the dict that `training_step` returned for the latest batch, before any checkpoint is saved."""

    @contextmanager
    def files_in(self, directory: Path) -> Iterator[list[str]]:
        """Write what is too large for a checkpoint to `directory`, and yield this rank's files, relative to it.

        Within the block, `state_dict` refers to those files. Outside it, `state_dict` holds everything itself.
        """
        yield []

    def setup(self, stage: str) -> None:
        self.rank_batch_size = self.split("batch_size", self.batch_size)

    def split(self, name: str, total: int) -> int:
        """Each rank's equal share of a global amount."""
        ranks = distributed.world_size()
        share = math.ceil(total / ranks)
        if share * ranks != total:
            say(f"data.{name} is rounded up from {total} to {share * ranks}, to split evenly over {ranks} devices.")
        return share

    def random_stream(self, updates: int) -> tuple[int | str, ...]:
        """The name of the stream that this rank's generators start on after this many updates."""
        return self.seed, "update", updates, distributed.rank()

    def train_dataloader(self) -> _Batches:
        return _Batches(self)

    def transfer_batch_to_device(self, batch: TensorDict, device: torch.device, dataloader_idx: int) -> TensorDict:
        return batch if device.type == "cpu" else batch.apply(lambda t: to_device(t, device), filter_empty=False)


class _Batches:
    """An endless stream with an epoch's length, and no position of its own.

    Without `__len__`, Lightning would fetch one batch ahead, and so collect with stale weights.
    """

    def __init__(self, data: DataModule) -> None:
        self._data = data

    def __len__(self) -> int:
        return self._data.eval_every

    def __iter__(self) -> _Batches:
        return self

    def __next__(self) -> TensorDict:
        if (instead := self._data.instead_of_batch) is not None:
            self._data.instead_of_batch = None
            instead()
            raise StopIteration
        seed_generators(*self._data.random_stream(self._data.trainer.global_step))
        return self._data.next_batch()

    def state_dict(self) -> dict[str, Any]:
        """Nothing, but Lightning warns when it resumes a loader that lacks this and `load_state_dict`."""
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass
