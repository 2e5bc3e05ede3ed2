"""`ReplayOptions` change how single steps are drawn from a replay, and `Sampling` applies them during a run."""

from dataclasses import dataclass, fields
from typing import Any

from tensordict import TensorDict

from voltrl.core import EnvConfig, Spec
from voltrl.core.record import on_host
from voltrl.data.buffers.hindsight import Hindsight
from voltrl.data.buffers.priorities import Priorities
from voltrl.data.buffers.replay import Replay
from voltrl.data.buffers.steps import StepSampler
from voltrl.envs.goals import Goals
from voltrl.errors import UserError, require
from voltrl.system import distributed
from voltrl.system.console import say

_SWITCHES = {
    "priority_exponent": "prioritized",
    "importance_exponent": "prioritized",
    "her_fraction": "her",
    "her_keeps_ends": "her",
}
FOR_SINGLE_STEPS = tuple(f"data.{name}" for name in ("prioritized", "her", *_SWITCHES))
"""These settings need batches of single steps from the replay alone."""


@dataclass(frozen=True)
class ReplayOptions:
    """`ReplayDataModule` describes each setting."""

    n_step: int = 1
    prioritized: bool = False
    priority_exponent: float = 0.6
    importance_exponent: float = 0.4
    her: bool = False
    her_fraction: float = 0.8
    her_keeps_ends: bool = False

    def __post_init__(self) -> None:
        for name in self.changed:
            if switch := _SWITCHES.get(name):
                require(getattr(self, switch), f"data.{name} has no effect without data.{switch}=true.")

    @property
    def changed(self) -> list[str]:
        """The names of the settings that are not at their defaults."""
        return [field.name for field in fields(self) if getattr(self, field.name) != field.default]

    def correction(self, update: int, total: int | None) -> float:
        """β rises in a line to 1 at the last update. In a run with no end, it stays where it began."""
        return self.importance_exponent + (1 - self.importance_exponent) * (min(1, update / total) if total else 0)


class Sampling:
    """It serves one rank of the DataModule named `owner`. With the default options, it asks the replay itself."""

    def __init__(self, options: ReplayOptions, owner: str) -> None:
        self.options, self._owner, self._has_sampled = options, owner, False
        self._sampler: StepSampler | None = None
        self._priorities: Priorities | None = None
        self._goals: Goals | None = None

    def summary(self) -> str:
        parts = [f"{self.options.n_step}-step returns"] * (self.options.n_step > 1)
        parts += ["priorities"] * self.options.prioritized + ["hindsight goals"] * self.options.her
        return f" with {', '.join(parts)}" if parts else ""

    def require_single_steps(self, has_them: bool, but: str = "") -> None:
        if not has_them and (names := [name for name in self.options.changed if name != but]):
            raise UserError(
                f"data.{', data.'.join(names)}: {self._owner} does not take its batches as single steps from "
                "sample_replay alone, so it cannot do this. Those of SAC and DQN can."
            )

    def start(self, replay: Replay, env: EnvConfig, spec: Spec, chunk: int, saved: list[dict[str, Any]]) -> None:
        """`saved` has each rank's `state_dict`, unless the run is new."""
        if not (options := self.options).changed and chunk == 1:
            return
        self._priorities = Priorities(replay, options.priority_exponent) if options.prioritized else None
        if self._priorities is not None and saved:
            if len(saved) == distributed.world_size() and "priorities" in saved[0]:
                self._priorities.load_state_dict(saved[distributed.rank()]["priorities"])
            else:
                say("The checkpoint has no priorities for this number of devices, so all steps start with equal ones.")
        self._goals = Goals(env, spec) if options.her else None
        hindsight = (
            Hindsight(replay, spec, self._goals, options.her_fraction, options.her_keeps_ends) if self._goals else None
        )
        self._sampler = StepSampler(replay, options.n_step, self._priorities, hindsight, chunk)

    def sample(self, replay: Replay, count: int, update: int, total: int | None) -> TensorDict:
        self._has_sampled = True
        if self._sampler is None:
            return replay.sample(count)
        return self._sampler.sample(count, self.options.correction(update, total))

    def after_update(self, outputs: Any) -> None:
        self.require_single_steps(self._has_sampled)
        if self._priorities is not None:
            require(
                isinstance(outputs, dict) and "td_error" in outputs,
                "data.prioritized needs the TD errors, and training_step gave none.\nAverage the critic's loss with "
                "voltrl.core.td_mean, and end training_step with: return td_errors(batch)",
            )
            self._priorities.update(on_host(outputs["td_error"]).numpy().ravel())

    def explain(self, exception: BaseException) -> None:
        if self.options.n_step > 1 and isinstance(exception, KeyError) and "reward" in str(exception):
            exception.add_note("With data.n_step, a sample has several rewards. voltrl.core.td_target adds them up.")

    def state_dict(self) -> dict[str, Any]:
        return {} if self._priorities is None else {"priorities": self._priorities.state_dict()}

    def close(self) -> None:
        if self._goals is not None:
            self._goals.close()
            self._goals = None
