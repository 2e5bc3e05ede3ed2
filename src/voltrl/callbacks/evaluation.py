"""Playing episodes after each epoch."""

from functools import partial
from typing import Any, Self

import pytorch_lightning as pl

from voltrl.callbacks.checkpoints import stoppable
from voltrl.core import Policy, distributed
from voltrl.core.console import say
from voltrl.core.loop import data_of, log_metrics
from voltrl.envs.evaluation import MAX_LENGTH, EpisodeResult, evaluate, splits_of, summarize_splits
from voltrl.envs.scores import reference_returns
from voltrl.envs.tasks import tasks_of
from voltrl.envs.vector import VectorEnv
from voltrl.errors import require, require_positive
from voltrl.limits import require_sizes


class Evaluation(pl.Callback):
    """Evaluates in the DataModule's environment after each epoch, and so also after the last update.

    It has environments of its own, and plays the same episodes each time, shared out over the ranks, in float32.
    In Procgen the result is that on unseen levels, and it plays as many episodes on the training levels.
    Does nothing if the DataModule has no environment.

    Args:
        episodes: Summed over ranks. In a task set, for each task.
        num_envs: Episodes that one rank plays side by side.
        max_length: Cuts an episode after this many actions. By default, only one without a time limit, after 27,000.
    """

    def __init__(self, episodes: int = 10, num_envs: int = 10, max_length: int | None = None) -> None:
        require_sizes("callbacks.evaluation", episodes=episodes, num_envs=min(num_envs, episodes))
        require_positive(max_length=max_length)
        self.episodes, self.num_envs, self.max_length = episodes, num_envs, max_length
        self.latest: dict[str, Any] = {}
        self.played: list[EpisodeResult] = []
        """The latest episodes in the task of training, for other callbacks to look into."""
        self.keeps_steps = False
        """Whether those have their observations and actions."""
        self._splits: list[VectorEnv] = []

    @classmethod
    def before(cls, callback: pl.Callback, trainer: Any, key: str) -> Self:
        """The evaluation whose episodes `callback`, which is at `callbacks.KEY`, looks into."""
        found = [other for other in trainer.callbacks[: trainer.callbacks.index(callback)] if isinstance(other, cls)]
        require(
            found, f"{type(callback).__name__} needs an Evaluation callback before it. Or set callbacks.{key}=null."
        )
        return found[0]

    @property
    def state_key(self) -> str:
        return "Evaluation"

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        env = data_of(trainer).env
        if env is None:
            return
        reference_returns(env)  # refuses wrong ones before any training
        self._seed, self._stoppable = data_of(trainer).seed, partial(stoppable, trainer)
        self._numbers = range(distributed.rank(), self.episodes * (len(tasks_of(env)) or 1), distributed.world_size())
        self._splits = [VectorEnv(split, max(1, min(self.num_envs, len(self._numbers)))) for split in splits_of(env)]
        if self._splits[0].max_episode_steps is None:
            say(
                f"{env.id} has no time limit, so evaluation cuts an episode after {self.max_length or MAX_LENGTH:,} "
                "actions. callbacks.evaluation.max_length changes that, and env.max_episode_steps sets a time limit."
            )

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: Any) -> None:
        if not self._splits:
            return
        results = [self.play(pl_module.policy(), split) for split in range(len(self._splits))]
        self.played, self.latest = results[-1], summarize_splits(results, self._splits[-1].config)
        metrics = _logged(self.latest, "eval") | _logged(self.latest.get("training_levels", {}), "eval/training_levels")
        for task, summary in self.latest.get("tasks", {}).items():
            metrics |= {f"eval/{name}/{task}": summary[name] for name in ("return_mean", "success") if name in summary}
        if cut := self.latest["episodes_cut"]:
            metrics["eval/episodes_cut"] = cut
            say(f"Warning: {cut} evaluation episodes had not ended, and were cut by callbacks.evaluation.max_length.")
        log_metrics(trainer, metrics)
        pl_module.log_dict(metrics, logger=False)  # for callbacks that monitor a metric

    def play(self, policy: Policy, split: int = -1) -> list[EpisodeResult]:
        """The evaluation's episodes with any policy, by default in the task of training. Every rank must call this."""
        options: dict[str, Any] = {"keep_steps": self.keeps_steps, "max_length": self.max_length}
        with self._stoppable() as check:
            ours = evaluate(policy, self._splits[split], self._numbers, self._seed, **options, before_step=check)
        return [episode for share in distributed.gather(ours) for episode in share]

    def teardown(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        while self._splits:
            self._splits.pop().close()

    def state_dict(self) -> dict[str, Any]:
        """The latest result, and the settings that repeat it."""
        return {
            "latest": self.latest,
            "episodes": self.episodes,
            "num_envs": self.num_envs,
            "max_length": self.max_length,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.latest = state_dict["latest"]


def _logged(summary: dict[str, Any], prefix: str) -> dict[str, float]:
    return {f"{prefix}/{name}": value for name, value in summary.items() if isinstance(value, float)}
