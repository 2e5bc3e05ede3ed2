"""The schedule says which steps each on-policy update trains on. It follows from the update's number alone."""

import functools
import math
from copy import copy
from typing import Literal, NamedTuple, Self

import numpy as np

from voltrl.core.seeding import derive_seed
from voltrl.errors import require
from voltrl.system import distributed


class Position(NamedTuple):
    """Locates an update in the schedule. All numbers count from 0, and `rollout` is the latest rollout."""

    rollout: int
    phase: Literal["policy", "auxiliary"]
    epoch: int
    minibatch: int

    @property
    def starts_phase(self) -> bool:
        return self.epoch == self.minibatch == 0


class Passes(NamedTuple):
    """A phase makes `epochs` passes over `steps`. Its minibatches consist of runs of `length` consecutive steps."""

    epochs: int
    steps: int
    batch_size: int
    length: int = 1

    @property
    def minibatches(self) -> int:
        return self.steps // self.batch_size

    @property
    def rank_length(self) -> int:
        """A run is cut shorter if it does not divide a rank's shard of the minibatch."""
        return math.gcd(self.length, self.batch_size // distributed.world_size())

    @property
    def updates(self) -> int:
        return self.epochs * self.minibatches


class Schedule:
    """A cycle is `period` rollouts, each with its policy phase, and then an auxiliary phase on the latest `kept`.

    The arguments are `RolloutDataModule`'s. Sizes that do not divide evenly are refused.
    """

    def __init__(
        self,
        num_envs: int,
        length: int,
        epochs: int,
        batch_size: int,
        aux_every: int | None = None,
        aux_rollouts: int | None = None,
        aux_epochs: int = 6,
        aux_batch_size: int | None = None,
        aux_length: int | None = None,
    ) -> None:
        self.num_envs, self.policy = num_envs, Passes(epochs, num_envs * length, batch_size)
        rollout = f"a rollout's steps (data.num_envs × data.length = {num_envs} × {length})"
        require(self.policy.steps > 1, "Advantages cannot be standardised over one step. Raise data.length.")
        _require_divides(batch_size, "data.batch_size", self.policy.steps, rollout)
        self.period, self.kept, self.auxiliary = 1, 1, self.policy._replace(epochs=0)
        self._passes = self.policy, self.auxiliary
        if aux_every is None:
            return
        self.period, self.kept = aux_every, aux_rollouts or aux_every
        require(self.kept <= aux_every, f"data.aux_rollouts={self.kept} is more than data.aux_every={aux_every}.")
        steps, size, run = self.kept * self.policy.steps, aux_batch_size or batch_size, aux_length or length
        _require_divides(run, "data.aux_length", length, "data.length")
        _require_divides(run, "data.aux_length (by default data.length)", size, "data.aux_batch_size")
        _require_divides(size, "data.aux_batch_size", steps, f"the steps of the {self.kept} rollouts in the buffer")
        self.auxiliary = Passes(aux_epochs, steps, size, run)
        self._passes = self.policy, self.auxiliary

    def in_sequences(self, length: int) -> Self:
        """Return the schedule whose policy phase trains on runs of `length` consecutive steps."""
        changed = copy(self)
        changed.policy = self.policy._replace(length=length)
        changed._passes = self._passes[0]._replace(length=length), self._passes[1]
        return changed

    def joining(self, count: int) -> Self:
        """Return the schedule in which each update takes `count` of the minibatches that the user set."""
        joined = copy(self)
        joined.policy, joined.auxiliary = (each._replace(batch_size=count * each.batch_size) for each in self._passes)
        for key, passes in (("batch_size", joined.policy), ("aux_batch_size", joined.auxiliary)):
            name = f"trainer.accumulate_grad_batches × data.{key}"
            _require_divides(passes.batch_size, name, passes.steps, "the steps that the phase trains on")
        return joined

    def check_ranks(self) -> None:
        amounts = {"num_envs": self.num_envs, "batch_size": self._passes[0].batch_size}
        for key, amount in {**amounts, "aux_batch_size": self._passes[1].batch_size}.items():
            _require_divides(distributed.world_size(), "The number of devices", amount, f"data.{key}")

    def updates_after(self, rollouts: int) -> int:
        return rollouts * self.policy.updates + rollouts // self.period * self.auxiliary.updates

    def position(self, updates: int) -> Position:
        """Return the position of the update that comes after `updates` updates."""
        cycles, done = divmod(updates, self.updates_after(self.period))
        first, auxiliary = cycles * self.period, done - self.period * self.policy.updates
        if auxiliary >= 0:
            return Position(first + self.period - 1, "auxiliary", *divmod(auxiliary, self.auxiliary.minibatches))
        rollout, done = divmod(done, self.policy.updates)
        return Position(first + rollout, "policy", *divmod(done, self.policy.minibatches))

    def needed_after(self, updates: int) -> range:
        """Return the rollouts collected in the first `updates` updates that later updates still train on."""
        position = self.position(updates)
        is_collected = position.phase == "auxiliary" or not position.starts_phase
        first_kept = (position.rollout // self.period + 1) * self.period - self.kept
        return range(min(first_kept, position.rollout), position.rollout + is_collected)

    def rows(self, position: Position, seed: int) -> np.ndarray:
        """Return this rank's minibatch, as rows of the latest rollout or of the whole buffer. Each epoch reshuffles."""
        passes = self.policy if position.phase == "policy" else self.auxiliary
        stream = (seed, "shuffle", position.rollout, position.phase, position.epoch, distributed.rank())
        return _shuffled(passes, distributed.world_size(), stream)[position.minibatch]


@functools.lru_cache(maxsize=1)
def _shuffled(passes: Passes, ranks: int, stream: tuple[int | str, ...]) -> np.ndarray:
    """Return the rows of all minibatches of one epoch, `[minibatches, size]`."""
    run = passes.rank_length
    runs = np.random.default_rng(derive_seed(*stream)).permutation(passes.steps // ranks // run)
    return (runs[:, None] * run + np.arange(run)).reshape(passes.minibatches, -1)


def _require_divides(part: int, part_name: str, total: int, total_name: str) -> None:
    require(
        total % part == 0,
        f"{part_name} is {part}, which does not divide {total_name}: {total}. Change one of them, so that it does.",
    )
