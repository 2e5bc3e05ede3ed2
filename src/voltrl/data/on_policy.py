"""On-policy methods learn from a `RolloutDataModule`."""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from operator import itemgetter
from pathlib import Path
from typing import Any, Literal, Protocol, TypeVar, cast

import numpy as np
import torch
from tensordict import NonTensorData, TensorDict
from torch import Tensor

from voltrl.core import Policy
from voltrl.core.env_config import AnyEnv
from voltrl.core.record import take_rows, to_device
from voltrl.data.buffers.rollouts import RolloutBuffer, step_bytes
from voltrl.data.collector import Transition
from voltrl.data.extras import Extras
from voltrl.data.minibatches import Schedule
from voltrl.data.online import OnlineDataModule
from voltrl.data.unrolling import Unroller
from voltrl.envs.infos import success_in
from voltrl.errors import require
from voltrl.functional.returns import running_sum
from voltrl.limits import BatchSize, Fraction, NumEnvs, PositiveInt
from voltrl.system import distributed
from voltrl.system.arguments import check_arguments
from voltrl.system.console import format_bytes, say
from voltrl.system.tree import Tree, leaves, map_tree

T = TypeVar("T")

_VALUED_AT_ONCE = 2**21, 2**13  # at most so many numbers, in so many observations


class Learner(Protocol):
    """What this DataModule asks of the algorithm. `algorithms/ppo/module.py` describes each."""

    device: torch.device
    auxiliary_purpose: str | None
    needs_transitions: bool

    def policy(self) -> Policy: ...
    def value(self, observation: Tree) -> Tensor: ...
    def start_rollout(self) -> None: ...
    def prepare(self, rollout: dict[str, Tensor], observations: Tree) -> dict[str, Tensor]: ...
    def annotate(self, observation: Tree) -> dict[str, Tensor]: ...


class RolloutDataModule(OnlineDataModule):
    """Collects a rollout with the current policy, and trains on it in shuffled minibatches: the policy phase.

    After every `aux_every` of those, an auxiliary phase trains on the latest rollouts together. An update is one
    minibatch of either, and `batch["phase"]` says which. All amounts are summed over ranks.

    Args:
        env_steps: The run has as many whole rollouts as fit. Any steps left over are taken, but not trained on.
        num_envs, length: A rollout is `length` actions in each environment.
        epochs: The number of passes over a rollout in its policy phase.
        batch_size: The number of steps in a minibatch, summed over devices.
        aux_every: The number of rollouts between two auxiliary phases. With None there is no such phase.
        aux_rollouts: The latest rollouts that the auxiliary phase trains on. None is all those of the cycle.
        aux_epochs: The number of passes in an auxiliary phase.
        aux_batch_size: The number of steps in an auxiliary minibatch. None is `batch_size`.
        aux_length: An auxiliary minibatch consists of runs of this many consecutive steps. None is `length`.
        reward_discount: Rewards are scaled by the spread of their running sum, with this discount.
        storage: `memory` is that of the simulator's device, and `host` is always RAM. `disk` keeps the rollouts in
            memory-mapped files under the trainer's root folder.
        eval_rollouts: Evaluation follows this many, rounded up to whole cycles, unless `eval_every` counts updates.
    """

    _reward_sum: Tensor
    _reserved = ("observation", "reward", "reward_sum", "terminated", "truncated", "continues", "next_value", "phase")

    def __init__(
        self,
        env: AnyEnv,
        *,
        env_steps: PositiveInt | None = None,
        num_envs: NumEnvs = 64,
        length: PositiveInt = 256,
        epochs: PositiveInt = 3,
        batch_size: BatchSize = 2048,
        aux_every: PositiveInt | None = None,
        aux_rollouts: PositiveInt | None = None,
        aux_epochs: PositiveInt = 6,
        aux_batch_size: BatchSize | None = None,
        aux_length: PositiveInt | None = None,
        reward_discount: Fraction = 0.99,
        storage: Literal["memory", "host", "disk"] = "memory",
        eval_rollouts: PositiveInt = 32,
        eval_every: PositiveInt | None = None,
        seed: int = 0,
    ) -> None:
        check_arguments(self, "data.")  # the schedule needs them before the base class has checked them
        auxiliary = (aux_every, aux_rollouts, aux_epochs, aux_batch_size, aux_length)
        self.schedule = schedule = Schedule(num_envs, length, epochs, batch_size, *auxiliary)
        self.length, self.rollout_size = length, num_envs * length
        self._eval_rollouts = math.ceil(eval_rollouts / schedule.period) * schedule.period
        eval_every = eval_every or schedule.updates_after(self._eval_rollouts)
        super().__init__(env, num_envs=num_envs, batch_size=batch_size, eval_every=eval_every, seed=seed)
        self.budget, self.reward_discount, self.storage = env_steps, reward_discount, storage
        self._rollouts = 0

    def set_batches_per_update(self, batches: int) -> None:
        """An update takes so many consecutive minibatches, and so a pass over a rollout has fewer updates."""
        if batches != self.batches_per_update:
            earlier, self.schedule = self.schedule, self.schedule.joining(batches)
            if self.eval_every == earlier.updates_after(self._eval_rollouts):
                self.eval_every = self.schedule.updates_after(self._eval_rollouts)
        super().set_batches_per_update(batches)

    @property
    def total_updates(self) -> int | None:
        limits = [super().total_updates, self.budget and self.schedule.updates_after(self._rollouts_in_budget)]
        return min((limit for limit in limits if limit is not None), default=None)

    def summary(self) -> str:
        text = f"{self.num_envs} × {self.env.id}, rollouts of {self.length} steps each"
        if self.schedule.kept > 1:
            text += f", a buffer of {self.schedule.kept}"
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
            "each device's shard of data.aux_batch_size.",
        )
        self._fit_sequences()
        super().setup(stage)
        keys = "data.num_envs, data.length or data.aux_rollouts"
        self._find_room(self.storage, self._buffer_bytes, "the buffer of rollouts", keys)

    def train_dataloader(self) -> Any:
        saved, self._saved = self._saved, []
        if not saved and self._has_collector and self.trainer.global_step:  # the same trainer is going on
            self._resume(distributed.gather(self._collector_state()))
        else:
            if not saved:
                self.env_steps = self._rollouts = 0
            self._make_buffer(saved)
            self._resume([rank["collector"] for rank in saved])
        self._check_budget()
        return super().train_dataloader()

    def next_batch(self) -> TensorDict:
        position = self.schedule.position(updates := self.trainer.global_step)
        if position.starts_phase:
            with torch.no_grad(), self.trainer.precision_plugin.forward_context():
                if position.phase == "policy":
                    self._collect()
                else:  # one pass, in place of a copy of the network that every minibatch would run
                    self._buffer.annotate(self._on_device(self._learner.annotate), self.schedule.auxiliary.minibatches)
        if updates + 1 == self.total_updates:
            self.trainer.should_stop = True
        first = self._buffer.first_row(position.rollout) if position.phase == "policy" else 0
        rows = first + self.schedule.rows(position, self.seed)
        steps = self._buffer.take(rows, self.batches_per_update)
        return TensorDict({**steps, "phase": _label(position.phase, len(rows))}, [len(rows)])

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

    def _fit_sequences(self) -> None:
        """A recurrent learner's sequences must divide both a rollout and each rank's minibatch."""
        learner: Any = self._learner
        if (wanted := getattr(learner, "sequence_length", 1)) == 1:
            return
        shard = self.batch_size // distributed.world_size()
        common = math.gcd(self.length, shard)
        length = learner.sequence_length = max(n for n in range(1, min(wanted, common) + 1) if common % n == 0)
        amounts = f"data.length ({self.length}) and each device's share of data.batch_size ({shard})"
        require(
            length > 1,
            f"A recurrent agent trains on sequences, whose length must divide {amounts}. Change one of them.",
        )
        if length != wanted:
            say(f"model.sequence_length is lowered from {wanted} to {length}, to divide {amounts}.")
        self.schedule = self.schedule.in_sequences(length)

    def _check_budget(self) -> None:
        total, steps = self.total_updates, self.rollout_size * self._repeat
        require(
            self.budget is None or self.schedule.updates_after(self._rollouts_in_budget) > self.trainer.global_step,
            f"env_steps={self.budget} leaves no room for a rollout, which takes {steps:,} steps.\n"
            f"Raise it to {self.env_steps + steps} or more{'' if self._rollouts else ', or lower data.length'}.",
        )
        first = self.schedule.period * self.schedule.policy.updates
        if self.schedule.auxiliary.epochs and total is not None and total <= first:
            message = (
                f"The run ends before its first auxiliary phase, which follows {first:,} updates and "
                f"{self.schedule.period * steps:,} steps, so {self._learner.auxiliary_purpose} would never train.\n"
                "Raise the budget, or lower data.aux_every."
            )
            has_room = self.budget is None or self._rollouts_in_budget >= self.schedule.period
            require(has_room or self.trainer.global_step, message)
            say(f"Warning: {message}", style="yellow")

    def _collect(self) -> None:
        """Collect a rollout, have the algorithm compute its advantages, and store both."""
        number, self._buffer.annotations = self._rollouts, {}
        observations = self._buffer[number]["observation"]
        self._learner.start_rollout()
        rollout, extras = self._roll_out(observations)
        self._rollouts += 1
        self._count(self.rollout_size)
        if self.budget is not None and self._rollouts == self._rollouts_in_budget:
            self._use_up(self.budget)
        rollout |= self._learner.prepare(rollout, observations)
        kept = {name: rollout[name] for name in (*self._buffer[number], *extras) if name != "observation"}
        self._buffer.write(number, map_tree(lambda column: column.transpose(0, 1), kept))

    def _roll_out(self, observations: Tree) -> tuple[dict[str, Tree], list[str]]:
        """Fill `observations`, which are `[environments, length]`. Return all else as `[length, environments]`.

        `next_value` is the value of the observation that a step led to, also at a time limit. The second result names
        the policy's extras.
        """
        whole, finals = self._step_by_step(observations) if self._unroller is None else self._unrolled(observations)
        extras, cut, is_hole = whole.extras, _cuts(whole.terminated, whole.truncated), ~whole.usable
        truncated = whole.truncated | np.append(is_hole[1:], cut[:1] & False, 0)  # what follows a step is unknown
        continues = ~(whole.terminated | truncated | cut)
        columns = {"action": extras.pop("draw", whole.action), "reward_sum": self._sum_rewards(whole), **extras}
        columns |= {"reward": whole.reward, "terminated": whole.terminated, "truncated": truncated}
        rollout = map_tree(self._send, columns | {"continues": continues})
        if "value" not in rollout:
            flat = map_tree(lambda column: column.flatten(0, 1), observations)
            rollout["value"] = self._values({"observation": flat}).view(-1, self.length).T
        rollout["next_value"] = rollout["value"].roll(-1, 0)
        if finals:
            final_values = self._values(map_tree(lambda *parts: torch.cat(parts), *finals))
            rollout["next_value"][tuple(map(self._send, cut.nonzero()))] = final_values
        if is_hole.any():
            self._fill_holes(rollout, observations, is_hole)
        return rollout, list(extras)

    def _step_by_step(self, observations: Tree) -> tuple[Transition, list[Tree]]:
        """Return a transition `[T, N]` without observations, and what the critic needs where the rollout is cut."""
        steps, finals = list[Transition](), list[Tree]()
        for time in range(self.length):
            step = self._step()
            map_tree(partial(_set_step, time), observations, step.observation)
            outcome = _outcome(step)
            if len(rows := (step.truncated if time < self.length - 1 else ~step.terminated).nonzero()[0]):
                finals.append(map_tree(partial(take_rows, rows), outcome))
            steps.append(Transition(None, *step[1:5], None, *step[6:10]))
        return Transition._make(map(_stacked, zip(*steps, strict=True))), finals

    def _unrolled(self, observations: Tree) -> tuple[Transition, list[Tree]]:
        """Do the same in a simulator that is pure torch."""
        whole, returns, infos, log = cast(Unroller, self._unroller).unroll(self.length)
        map_tree(lambda kept, new: kept.copy_(new.transpose(0, 1)), observations, whole.observation)
        self._log(log)
        success = {} if (flags := success_in(infos)) is None else {"success": flags}
        self._log_episodes(
            {"return_mean": returns, **success}, whole.step_count[whole.terminated | whole.truncated], infos
        )
        outcome, rows = _outcome(whole), np.flatnonzero(_cuts(whole.terminated, whole.truncated))
        return whole, [map_tree(lambda column: take_rows(rows, column.flatten(0, 1)), outcome)] if len(rows) else []

    def _fill_holes(self, rollout: dict[str, Tree], observations: Tree, is_hole: np.ndarray) -> None:
        """Where a copy has no usable step, put a second sample of a random real one, as an episode of its own.

        So every minibatch has its full size, and no loss needs to know of a mask.
        """
        require(not is_hole.all(), f"No copy of {self.env.id} took a usable step in a rollout. Raise data.length.")
        holes, real = np.argwhere(is_hole), np.argwhere(~is_hole)
        sources = real[torch.randint(len(real), [len(holes)]).numpy()]
        for _, column in (*leaves(rollout), *leaves(map_tree(lambda each: each.transpose(0, 1), observations))):
            to, source = (tuple(to_device(torch.from_numpy(cells), column.device).T) for cells in (holes, sources))
            column[to] = column[source]
        rollout["truncated"] = rollout["truncated"] | self._send(is_hole)
        rollout["continues"] = rollout["continues"] & self._send(~is_hole)

    def _values(self, inputs: dict[str, Tree]) -> Tensor:
        """Value observations and any memories, in pieces whose activations stay small."""
        columns = [column for _, column in leaves(inputs)]
        size = min(_VALUED_AT_ONCE[0] // sum(column[0].numel() for column in columns) + 1, _VALUED_AT_ONCE[1])
        pieces = (map_tree(itemgetter(slice(first, first + size)), inputs) for first in range(0, len(columns[0]), size))
        return torch.cat([self._on_device(self._learner.value)(*piece.values()) for piece in pieces])

    def _sum_rewards(self, steps: Transition) -> Tensor:
        """Follow each episode's discounted sum of rewards through `[T, N]` steps. Its spread scales the rewards."""
        weights = self._send(np.where(steps.valid, self.reward_discount * (steps.step_count > 0), 1))
        sums = running_sum(self._send(steps.reward), weights, self._send(self._reward_sum))
        self._reward_sum = sums[-1].clone()
        return sums

    def _use_up(self, budget: int) -> None:
        while count := min(self.num_envs, (budget - self.env_steps) // self._repeat):
            if (mask := self._env_numbers < count).any():
                step = self._step(mask)._replace(observation=None, next_observation=None)
                self._sum_rewards(Transition._make(_stacked([field]) for field in step))
            self._count(count)

    def _send(self, values: np.ndarray | Tensor) -> Tensor:
        return to_device(torch.as_tensor(values) if isinstance(values, np.ndarray) else values, self._learner.device)

    def _on_device(self, method: Callable[..., T]) -> Callable[..., T]:
        """Wrap a method of the learner, so that it takes tensors from any device."""
        return lambda *trees: method(*(map_tree(self._send, tree) for tree in trees))

    def _make_buffer(self, saved: list[dict[str, Any]]) -> None:
        shape = (self.num_envs // distributed.world_size(), self.length)
        self._buffer = RolloutBuffer(self.spec, self.schedule.kept, shape, self._directory, self._device)
        if saved:
            self._buffer.restore([rank["buffer"] for rank in saved], Path(self.trainer.ckpt_path or "").parent)

    def _resume(self, saved: list[dict[str, Any]]) -> None:
        """Make the collector from the states that the ranks saved. A new run has none."""
        self._make_collector(saved)
        envs = self._collector.envs
        is_pure = getattr(envs, "can_step_purely", False) and envs.device == self._learner.device
        self._unroller = Unroller(self._collector, Extras(self._reserved)) if is_pure else None
        self._reward_sum = torch.zeros(len(self._env_numbers), dtype=torch.float64)
        if len(saved) == distributed.world_size():
            self._reward_sum = saved[distributed.rank()]["reward_sum"]

    def _collector_state(self) -> dict[str, Any]:
        return {**self._episodes_state(), "reward_sum": self._reward_sum.cpu()}


def _outcome(step: Transition) -> dict[str, Tree]:
    """Take from a step what the critic needs to value where it led."""
    memory = {"memory": step.extras.pop("next_memory")} if "next_memory" in step.extras else {}
    return {"observation": step.next_observation, **memory}


def _cuts(terminated: np.ndarray, truncated: np.ndarray) -> np.ndarray:
    """Return where a rollout `[T, N]` lacks the step that follows, although the episode has not terminated."""
    return np.concatenate([truncated[:-1], ~terminated[-1:]])


def _set_step(time: int, kept: Tensor, new: Tensor) -> None:
    kept[:, time] = new


def _stacked(steps: Sequence[Tree]) -> Tree:
    """An output of the policy that some steps lack is left out."""
    if isinstance(steps[0], dict):
        return {name: _stacked([step[name] for step in steps]) for name in steps[0] if all(name in s for s in steps)}
    return torch.stack(list(steps)) if isinstance(steps[0], Tensor) else None if steps[0] is None else np.array(steps)


@cache
def _label(text: str, count: int) -> NonTensorData:
    return NonTensorData(text, batch_size=[count])
