"""Playing episodes after each epoch."""

from typing import Any

import pytorch_lightning as pl

from voltrl.core import distributed
from voltrl.core.console import say
from voltrl.core.loop import data_of, log_metrics
from voltrl.envs.evaluation import evaluate, summarize
from voltrl.envs.scores import reference_returns
from voltrl.envs.tasks import tasks_of
from voltrl.envs.vector import VectorEnv
from voltrl.errors import require_positive

_LOGGED = ("return_mean", "return_std", "length_mean", "score", "success")


class Evaluation(pl.Callback):
    """Evaluates in the DataModule's environment after each epoch, and so also after the last update.

    It has environments of its own, and plays the same episodes each time, shared out over the ranks, in float32.
    Does nothing if the DataModule has no environment.

    Args:
        episodes: Summed over ranks. In a task set, for each task.
        num_envs: Episodes that one rank plays side by side.
    """

    def __init__(self, episodes: int = 10, num_envs: int = 10) -> None:
        require_positive(episodes=episodes, num_envs=num_envs)
        self.episodes, self.num_envs = episodes, num_envs
        self.latest: dict[str, Any] = {}
        self._envs: VectorEnv | None = None

    @property
    def state_key(self) -> str:
        return "Evaluation"

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        env = data_of(trainer).env
        if env is None:
            return
        reference_returns(env)  # refuses wrong ones before any training
        self._numbers = range(distributed.rank(), self.episodes * (len(tasks_of(env)) or 1), distributed.world_size())
        self._envs = VectorEnv(env, max(1, min(self.num_envs, len(self._numbers))))
        if self._envs.max_episode_steps is None:
            say(f"{env.id} has no time limit. If its episodes may never end, set env.max_episode_steps.")

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: Any) -> None:
        if self._envs is None:
            return
        seed = data_of(trainer).seed
        shares = distributed.gather(evaluate(pl_module.policy(), self._envs, self._numbers, seed))
        self.latest = summarize((episode for share in shares for episode in share), self._envs.config)
        metrics = {f"eval/{name}": self.latest[name] for name in _LOGGED if self.latest.get(name) is not None}
        for task, summary in self.latest.get("tasks", {}).items():
            metrics |= {f"eval/{name}/{task}": summary[name] for name in ("return_mean", "success") if name in summary}
        log_metrics(trainer, metrics)
        pl_module.log_dict(metrics, logger=False)  # for callbacks that monitor a metric

    def teardown(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        if self._envs is not None:
            self._envs.close()
            self._envs = None

    def state_dict(self) -> dict[str, Any]:
        """The latest result, and the settings that repeat it."""
        return {"latest": self.latest, "episodes": self.episodes, "num_envs": self.num_envs}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.latest = state_dict["latest"]
