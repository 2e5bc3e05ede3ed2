"""What the DataModules that step environments share."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from voltrl.core import DataModule, EnvConfig, Spec
from voltrl.data.runner import Runner
from voltrl.data.scratch import remove_scratch
from voltrl.envs.suites import action_repeat
from voltrl.envs.tasks import tasks_of
from voltrl.envs.vector import env_spec
from voltrl.errors import require


class CollectingDataModule(DataModule):
    """Each rank runs its share of one task's environments, and saves what it has collected beside the checkpoint."""

    env: EnvConfig

    def __init__(self, env: EnvConfig | str, *, batch_size: int, eval_every: int, seed: int) -> None:
        require(env is not None, "Online learning needs an environment. Set env.id, for example env.id=Pendulum-v1.")
        super().__init__(env, batch_size=batch_size, eval_every=eval_every, seed=seed)
        require(
            not tasks_of(self.env), f"{self.env.id} is a task set, which is learned offline. Set env.id to one task."
        )
        self._repeat, self._in_files = action_repeat(self.env), False
        self._saved: list[dict[str, Any]] = []  # each rank's state, which waits until the policy is on its device
        self._runner: Runner | None = None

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

    def teardown(self, stage: str) -> None:
        if self._runner is not None:
            self._runner.rollout.envs.close()
        remove_scratch(self.trainer)

    def on_exception(self, exception: BaseException) -> None:
        self.teardown("fit")

    def _write_files(self, directory: Path) -> list[str]:
        raise NotImplementedError

    def _new_runner(self, total: int, saved: list[dict[str, Any]]) -> Runner:
        policy = self.trainer.lightning_module.policy()  # type: ignore[operator]
        self._runner = Runner.for_rank(policy, self.env, total, self.metrics, self.seed, saved)
        return self._runner
