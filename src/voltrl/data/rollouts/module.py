"""The DataModule of on-policy learning."""

import math
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal, Protocol, TypeVar, cast

import numpy as np
import torch
from tensordict import NonTensorData, TensorDict
from torch import Tensor

from voltrl.core import EnvConfig, Policy, distributed
from voltrl.core.console import format_bytes, say
from voltrl.core.record import unchecked
from voltrl.core.tree import Tree, map_tree
from voltrl.data.collecting import CollectingDataModule
from voltrl.data.rollouts.buffer import RolloutBuffer, step_bytes
from voltrl.data.rollouts.collector import RolloutCollector
from voltrl.data.rollouts.schedule import Schedule
from voltrl.data.scratch import check_fits, new_scratch
from voltrl.errors import require, require_fraction, require_positive

T = TypeVar("T")


class Learner(Protocol):
    """What this DataModule asks of the algorithm. `algorithms/dcpg/base.py` describes each."""

    device: torch.device
    auxiliary_purpose: str | None
    needs_transitions: bool

    def policy(self) -> Policy: ...
    def value(self, observation: Tree) -> Tensor: ...
    def start_rollout(self) -> None: ...
    def prepare(self, rollout: dict[str, Tensor], observations: Tree) -> dict[str, Tensor]: ...
    def annotate(self, observation: Tree) -> dict[str, Tensor]: ...


class RolloutDataModule(CollectingDataModule):
    """Collects a rollout with the current policy, and trains on it in shuffled minibatches: the policy phase.

    After every `aux_every` of those, an auxiliary phase trains on the latest rollouts together. An update is one
    minibatch of either, and `batch["phase"]` says which. All amounts are summed over ranks.

    Args:
        env_steps: The run has as many whole rollouts as fit. Any steps left over are taken, but not trained on.
        num_envs, length: A rollout is `length` actions in each environment.
        epochs, batch_size: Passes over a rollout in its policy phase, and the steps in one minibatch.
        aux_every: Rollouts in a cycle. None has no auxiliary phase.
        aux_rollouts: The latest rollouts that the auxiliary phase trains on. None is all those of the cycle.
        aux_epochs, aux_batch_size: Its passes and minibatches. None is `batch_size`.
        aux_length: Its minibatches consist of runs of this many consecutive steps. None is `length`.
        reward_discount: Rewards are scaled by the spread of their running sum, with this discount.
        storage: `disk` keeps the rollouts in memory-mapped files under the trainer's root folder.
        eval_rollouts: Evaluation follows this many, rounded up to whole cycles, unless `eval_every` counts updates.
    """

    def __init__(
        self,
        env: EnvConfig | str,
        *,
        env_steps: int | None = None,
        num_envs: int = 64,
        length: int = 256,
        epochs: int = 3,
        batch_size: int = 2048,
        aux_every: int | None = None,
        aux_rollouts: int | None = None,
        aux_epochs: int = 6,
        aux_batch_size: int | None = None,
        aux_length: int | None = None,
        reward_discount: float = 0.99,
        storage: Literal["memory", "disk"] = "memory",
        eval_rollouts: int = 32,
        eval_every: int | None = None,
        seed: int = 0,
    ) -> None:
        require_positive(env_steps=env_steps, eval_rollouts=eval_rollouts, eval_every=eval_every)
        require_fraction(reward_discount=reward_discount)
        auxiliary = (aux_every, aux_rollouts, aux_epochs, aux_batch_size, aux_length)
        self.schedule = schedule = Schedule(num_envs, length, epochs, batch_size, *auxiliary)
        self.num_envs, self.length, self.rollout_size = num_envs, length, num_envs * length
        eval_every = eval_every or schedule.updates_after(math.ceil(eval_rollouts / schedule.period) * schedule.period)
        super().__init__(env, batch_size=batch_size, eval_every=eval_every, seed=seed)
        self.budget, self.reward_discount, self.storage = env_steps, reward_discount, storage
        self._rollouts = 0
        self._collector: RolloutCollector | None = None

    @property
    def total_updates(self) -> int | None:
        limits = [super().total_updates, self.budget and self.schedule.updates_after(self._rollouts_in_budget)]
        return min((limit for limit in limits if limit is not None), default=None)

    def summary(self) -> str:
        text = f"{self.num_envs} × {self.env.id}, rollouts of {self.length} steps each"
        text += f", a buffer of {self.schedule.kept}" * (self.schedule.kept > 1)
        return f"{text} ({format_bytes(self._buffer_bytes)} in {self.storage})"

    def setup(self, stage: str) -> None:
        is_phasic, name = self.schedule.auxiliary.epochs > 0, type(self._learner).__name__
        purpose = self._learner.auxiliary_purpose
        require(is_phasic or not purpose, f"{name} trains {purpose} in the auxiliary phase. Set data.aux_every.")
        require(purpose or not is_phasic, f"{name} has no auxiliary phase. Set data.aux_every=null.")
        self.schedule.check_ranks()
        require(
            self.schedule.auxiliary.rank_length > 1 or not self._learner.needs_transitions,
            f"{name} learns from consecutive steps. Set data.aux_length to 2 or more, and to a number that divides "
            "each device's share of data.aux_batch_size.",
        )
        super().setup(stage)
        self._directory = new_scratch(self.trainer, self.storage)
        size, fix = self._buffer_bytes // self.trainer.num_nodes, "data.num_envs, data.length or data.aux_rollouts"
        check_fits(size, self._directory, "the buffer of rollouts", fix)

    def train_dataloader(self) -> Any:
        saved, self._saved = self._saved, []
        if not saved and self._collector is not None and self.trainer.global_step:  # the same trainer is going on
            self._make_collector(distributed.gather(self._collector_state()))
        else:
            if not saved:
                self.env_steps = self._rollouts = 0
            self._make_buffer(saved)
            self._make_collector([rank["collector"] for rank in saved])
        self._check_budget()
        return super().train_dataloader()

    def next_batch(self) -> TensorDict:
        position = self.schedule.position(self.trainer.global_step)
        if position.starts_phase:
            with torch.no_grad(), self.trainer.precision_plugin.forward_context():
                if position.phase == "policy":
                    self._collect()
                else:  # one pass, in place of a copy of the network that every minibatch would run
                    self._buffer.annotate(self._on_device(self._learner.annotate), self.schedule.auxiliary.minibatches)
        if self.trainer.global_step + 1 == self.total_updates:
            self.trainer.should_stop = True
        first = self._buffer.first_row(position.rollout) if position.phase == "policy" else 0
        rows = first + self.schedule.rows(position, self.seed)
        return unchecked({**self._buffer.take(rows), "phase": _label(position.phase, len(rows))}, [len(rows)])

    def sample(self, count: int, generator: np.random.Generator) -> TensorDict:
        """At most `count` different steps of this rank's latest rollout."""
        rows = self._buffer.first_row(self._rollouts - 1) + generator.permutation(self._buffer.rollout_rows)[:count]
        return TensorDict(self._buffer.take(rows), [len(rows)])

    def state_dict(self) -> dict[str, Any]:
        buffer = self._buffer.state_dict(self.schedule.needed_after(self.trainer.global_step), in_files=self._in_files)
        ranks = distributed.gather({"buffer": buffer, "collector": self._collector_state()})
        return {"env_steps": self.env_steps, "rollouts": self._rollouts, "ranks": ranks}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.env_steps, self._rollouts = state_dict["env_steps"], state_dict["rollouts"]
        self._saved = state_dict["ranks"]

    def _write_files(self, directory: Path) -> list[str]:
        return self._buffer.save(self.schedule.needed_after(self.trainer.global_step), directory)

    @property
    def _learner(self) -> Learner:
        return cast(Learner, self.trainer.lightning_module)

    @property
    def _buffer_bytes(self) -> int:
        return self.schedule.kept * self.rollout_size * step_bytes(self.spec)

    @property
    def _rollouts_in_budget(self) -> int:
        assert self.budget is not None
        steps = self.rollout_size * self._repeat
        untrained = max(0, self.env_steps - self._rollouts * steps)  # left over by an earlier budget, or by this one
        return (self.budget - untrained) // steps

    def _check_budget(self) -> None:
        total, steps = self.total_updates, self.rollout_size * self._repeat
        require(
            self.budget is None or self.schedule.updates_after(self._rollouts_in_budget) > self.trainer.global_step,
            f"env_steps={self.budget} leaves no room for a rollout, which takes {steps:,} steps.\n"
            f"Raise it to {self.env_steps + steps} or more{', or lower data.length' * (not self._rollouts)}.",
        )
        first = self.schedule.period * self.schedule.policy.updates
        if self.schedule.auxiliary.epochs and total is not None and total <= first:
            say(
                f"Warning: the run ends before its first auxiliary phase, which follows {first:,} updates and "
                f"{self.schedule.period * steps:,} steps, so {self._learner.auxiliary_purpose} would never train. "
                "Raise the budget, or lower data.aux_every.",
                style="yellow",
            )

    def _collect(self) -> None:
        assert self._collector is not None
        kept, self._buffer.annotations = self._buffer[self._rollouts], {}
        observations = kept.pop("observation")
        self._learner.start_rollout()
        rollout = self._collector.collect(observations, self.length)
        self._rollouts += 1
        self._count(self.rollout_size)
        if self.budget is not None and self._rollouts == self._rollouts_in_budget:
            self._use_up(self.budget)
        device = self._learner.device
        rollout = {name: column.to(device) for name, column in rollout.items()}
        rollout |= self._learner.prepare(rollout, map_tree(torch.from_numpy, observations))
        for name, column in kept.items():
            np.copyto(column, rollout[name].transpose(0, 1).cpu().numpy())

    def _use_up(self, budget: int) -> None:
        assert self._collector is not None
        while count := min(self.num_envs, (budget - self.env_steps) // self._repeat):
            if len(indices := np.flatnonzero(self._collector.runner.numbers < count)):
                self._collector.step(indices)
            self._count(count)

    def _count(self, actions: int) -> None:
        assert self._collector is not None
        cut, self._collector.steps_cut = distributed.total(self._collector.steps_cut), 0
        self.env_steps += actions * self._repeat - cut

    def _on_device(self, method: Callable[[Tree], T]) -> Callable[[Tree], T]:
        """The learner's method, for NumPy observations."""
        return lambda arrays: method(map_tree(partial(torch.as_tensor, device=self._learner.device), arrays))

    def _make_buffer(self, saved: list[dict[str, Any]]) -> None:
        shape = (self.num_envs // distributed.world_size(), self.length)
        self._buffer = RolloutBuffer(self.spec, self.schedule.kept, shape, self._directory)
        if saved:
            self._buffer.restore([rank["buffer"] for rank in saved], Path(self.trainer.ckpt_path or "").parent)

    def _make_collector(self, saved: list[dict[str, Any]]) -> None:
        runner = self._new_runner(self.num_envs, saved)
        self._collector = RolloutCollector(runner, self._on_device(self._learner.value), self.reward_discount)
        if len(saved) == distributed.world_size():
            self._collector.reward_sum[:] = saved[distributed.rank()]["reward_sum"]

    def _collector_state(self) -> dict[str, Any]:
        assert self._collector is not None
        return {**self._collector.runner.state_dict(), "reward_sum": self._collector.reward_sum.tolist()}


@cache
def _label(text: str, count: int) -> NonTensorData:
    return NonTensorData(text, batch_size=[count])
