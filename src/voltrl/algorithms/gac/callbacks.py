"""Saving the learned reward, and holding it and the learner against the expert and the true reward."""

from pathlib import Path
from typing import Any

import pytorch_lightning as pl

from voltrl.algorithms.gac.measures import Steps, action_error, diagnostics, draw_rewards, learned_rewards, summary
from voltrl.algorithms.gac.reward_file import save_reward
from voltrl.callbacks import Evaluation, data_of, log_image, log_metrics, log_video, stoppable
from voltrl.core import Policy, RandomPolicy, distributed, seed_generators
from voltrl.data import generating_policy
from voltrl.envs import make_envs
from voltrl.errors import require
from voltrl.evaluation import film
from voltrl.loading import policy_of, read_weights

_MOST_DEMONSTRATIONS = 10


class RewardFiles(pl.Callback):
    """After each epoch, writes `rewards/reward-UPDATE.pt` and `reward.pt` under the trainer's root folder."""

    only_observes = True

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: Any) -> None:
        def save() -> None:
            for name in (f"rewards/reward-{trainer.global_step:08}.pt", "reward.pt"):
                save_reward(
                    pl_module.reward, Path(trainer.default_root_dir) / name, trainer.global_step, data_of(trainer).env
                )

        distributed.on_first_rank(save)


class Imitation(pl.Callback):
    """Measures `Evaluation`'s episodes beside the expert's and a random policy's. Logs the figures under `imitation/`,
    adds them to the evaluation's result, and plots both rewards along an episode to `media/reward-UPDATE.png`.

    Args:
        expert: A checkpoint of any algorithm. `auto` takes the policy behind a `-local` dataset. Without an expert,
            the demonstrations stand in for its episodes.
        video: Films the expert once, to `media/expert.mp4`.
    """

    only_observes = True

    def __init__(self, expert: str | None = "auto", video: bool = False) -> None:
        self.expert, self.video = expert, video

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._evaluation = Evaluation.before(self, trainer, "imitation")
        self._evaluation.keeps_steps = True
        self._others: dict[str, list[Steps]] = {}
        dataset, spec = trainer.datamodule.offline, pl_module.spec
        path = (dataset and generating_policy(dataset.dataset)) if self.expert == "auto" else self.expert
        self._expert: Policy | None = policy_of(read_weights(path, lambda: spec)) if path else None
        if self._expert is not None:
            require(
                self._expert.spec == spec,
                f"The expert {path} is for {self._expert.spec}. This task has {spec}.\n"
                f"Set callbacks.imitation.expert to a checkpoint for this task, or to null.",
            )

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: Any) -> None:
        self._others = self._others or self._play_others(trainer, pl_module)
        episodes = {"learner": [*map(Steps.of, sorted(self._evaluation.played))], **self._others}
        learned = {who: [learned_rewards(pl_module, steps) for steps in played] for who, played in episodes.items()}
        figures = summary(episodes, learned) | diagnostics(pl_module, episodes, data_of(trainer).seed)
        if "expert" in episodes:
            figures["action_error_on_expert_states"] = action_error(pl_module.policy(), episodes["expert"])
        if self._expert is not None:
            seed_generators(data_of(trainer).seed, "expert's actions")  # it may sample
            figures["action_error_on_learner_states"] = action_error(self._expert, episodes["learner"])
        self._evaluation.latest["imitation"] = figures
        log_metrics(trainer, {f"imitation/{name}": figure for name, figure in figures.items()})
        path = Path(trainer.default_root_dir) / "media" / f"reward-{trainer.global_step:08}.png"
        distributed.on_first_rank(lambda: draw_rewards(path, episodes, learned))
        for logger in trainer.loggers if trainer.is_global_zero else []:
            log_image(logger, "imitation/rewards", path, trainer.global_step)

    def _play_others(self, trainer: Any, model: Any) -> dict[str, list[Steps]]:
        """These never change, so they are played once."""
        data = trainer.datamodule
        policies = {**({} if self._expert is None else {"expert": self._expert}), "random": RandomPolicy(model.spec)}
        played = {who: [*map(Steps.of, sorted(self._evaluation.play(policy)))] for who, policy in policies.items()}
        if self._expert is None and data.offline:
            episodes = data.offline.episodes
            count = min(len(episodes.lengths), _MOST_DEMONSTRATIONS)
            played = {"expert": [Steps.recorded(episodes.part(n, n + 1), model.spec) for n in range(count)], **played}
        with stoppable(trainer) as check:
            if self._expert is not None and self.video and trainer.is_global_zero:
                with make_envs(data.env, render=True) as envs:
                    stem = Path(trainer.default_root_dir) / "media" / "expert"
                    path = film(self._expert, envs, stem, data.seed, before_step=check)
                for logger in trainer.loggers:
                    log_video(logger, "imitation/expert", path, trainer.global_step)
        return played
