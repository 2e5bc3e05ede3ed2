"""`Evaluation` plays episodes after each epoch, and for `trainer.validate`, `trainer.test` and `voltrl eval`."""

import re
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import fields, replace
from functools import partial
from typing import Any, Self

import pytorch_lightning as pl
from pytorch_lightning.trainer.states import TrainerFn
from pytorch_lightning.utilities.model_helpers import is_overridden

from voltrl.callbacks.checkpoints import stoppable
from voltrl.callbacks.loggers import MetricsCSV
from voltrl.core import EnvConfig, Policy
from voltrl.data.collector import require_statistics
from voltrl.envs import BatchedEnv, env_for_spec, make_envs
from voltrl.envs.scores import reference_returns
from voltrl.envs.task_sets import tasks_of
from voltrl.errors import did_you_mean, require
from voltrl.evaluation.playing import MAX_LENGTH, EpisodeResult, evaluate, fresh_seed
from voltrl.evaluation.result import splits_of, summarize, summarize_splits
from voltrl.limits import EvaluationEpisodes, NumEnvs, PositiveInt
from voltrl.system import distributed
from voltrl.system.arguments import check_arguments
from voltrl.system.console import say
from voltrl.system.temporary import setting
from voltrl.training.lightning_logs import publish
from voltrl.training.loop import data_of, log_metrics

_TAKEN = ("training_levels", "info")


class Evaluation(pl.Callback):
    """Evaluates in the DataModule's environment after each epoch, and so also after the last update.
    Weights from another run are evaluated before the first update too.

    It has environments of its own, and plays the same episodes each time, shared out over the ranks, in float32.
    Only `trainer.test` plays other episodes, because these have chosen `best.ckpt`.
    In Procgen the result is that on unseen levels, and it plays as many episodes on the training levels.
    Does nothing if the DataModule has no environment.

    Args:
        episodes: The number of episodes in an evaluation, summed over devices. A task set plays so many of each task.
        num_envs: How many of those episodes a device plays side by side.
        max_length: Cuts an episode after this many actions. By default, only one without a time limit, after 27,000.
        variants: Further tasks to play, each a name and the `env` settings that differ, as in
            `{moon: {kwargs: {g: 1.6}}}`. They are logged under `eval/NAME/`, and choose no checkpoint.
    """

    only_observes = True

    def __init__(
        self,
        episodes: EvaluationEpisodes = 10,
        num_envs: NumEnvs = 10,
        max_length: PositiveInt | None = None,
        variants: dict[str | int, dict[str, Any]] | None = None,
    ) -> None:
        check_arguments(self, "callbacks.evaluation.")
        self.variants = {str(name): dict(changes) for name, changes in (variants or {}).items()}
        self.episodes, self.num_envs, self.max_length = episodes, num_envs, max_length
        self.latest: dict[str, Any] = {}
        self.played: list[EpisodeResult] = []
        """The latest episodes in the task of training, for other callbacks to look into."""
        self.keeps_steps = False
        """Whether those have their observations and actions."""
        self.keeps_samples = False
        """Whether those have their `samples`."""
        self._splits: list[BatchedEnv] = []
        self._variants: dict[str, BatchedEnv] = {}
        self._stoppable: Callable[[], AbstractContextManager[Any]] = nullcontext
        self._cleanup = ExitStack()

    @classmethod
    def unless_in(cls, trainer: Any, undo: ExitStack) -> list[pl.Callback]:
        """Return a default evaluation for one call of `validate` or `test`, if the trainer has none of its own."""
        if any(isinstance(callback, cls) for callback in trainer.callbacks):
            return []
        default = cls()
        undo.callback(default.teardown)
        undo.callback(
            lambda: setattr(trainer, "callbacks", [each for each in trainer.callbacks if each is not default])
        )
        return [default]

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

    def setup(self, trainer: Any, pl_module: pl.LightningModule, stage: str) -> None:
        data = data_of(trainer)
        require(
            data.env or stage == "fit" or (stage == "validate" and data.held_out),
            f"trainer.{stage} plays episodes, and the DataModule has no environment. Give it an env.",
        )
        if data.env is None:
            return
        is_limited = not (isinstance(trainer.limit_val_batches, float) and trainer.limit_val_batches == 1)
        has_batches = any(is_overridden("val_dataloader", owner) for owner in (data, pl_module))
        if is_limited and not (trainer.fast_dev_run or has_batches or data.held_out):
            say("Warning: trainer.limit_val_batches does not limit episodes. Set callbacks.evaluation.episodes.")
        self._stoppable = partial(stoppable, trainer)
        spec = getattr(pl_module, "spec", None)
        env = env_for_spec(data.env, spec) if spec and stage != "fit" else data.env  # a fit has settled that already
        seed = fresh_seed(data.seed) if stage == "test" else data.seed
        self.open(splits_of(env), seed, [distributed.rank()], distributed.world_size())
        if spec and not data.collects:
            require_statistics(spec, self._splits[0])  # now, and not after the first epoch
        self._variants = {name: self._open_variant(name, changes) for name, changes in self.variants.items()}
        if self._splits[0].spec.episode_length is None:
            say(
                f"{data.env.id} has no time limit, so evaluation cuts an episode after "
                f"{self.max_length or MAX_LENGTH:,} actions. callbacks.evaluation.max_length changes that, and "
                "env.max_episode_steps sets a time limit."
            )

    def on_train_epoch_start(self, trainer: pl.Trainer, pl_module: Any) -> None:
        is_new = trainer.global_step == 0 and trainer.ckpt_path is None
        if self._splits and is_new and pl_module.is_pretrained:
            log_metrics(trainer, self._metrics(pl_module.policy()))
            say(f"Before the first update, the return is {self.latest['return_mean']:.1f}.")

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: Any) -> None:
        if self._splits:
            metrics = self._metrics(pl_module.policy())
            log_metrics(trainer, metrics)
            publish(trainer, metrics)

    def on_test_epoch_end(self, trainer: pl.Trainer, pl_module: Any) -> None:
        """`test` and `validate` return what is logged here. It is not a row of the run's `metrics.csv`."""
        if trainer.state.fn != TrainerFn.FITTING:
            others = [logger for logger in trainer.loggers if not isinstance(logger, MetricsCSV)]
            self._cleanup.enter_context(setting(trainer, _loggers=others))
            pl_module.log_dict(self._metrics(pl_module.policy()) if self._splits else {}, sync_dist=True)

    on_validation_epoch_end = on_test_epoch_end

    def teardown(self, *_: Any, **__: Any) -> None:
        self._cleanup.close()
        self._splits, self._variants = [], {}

    on_exception = teardown

    def open(self, splits: list[EnvConfig], seed: int, ranks: Iterable[int], world_size: int) -> None:
        """Make the environments for the episodes that these ranks play. `splits_of` describes the `splits`."""
        reference_returns(splits[0])  # refuses wrong ones before any training
        total = self.episodes * (len(tasks_of(splits[0])) or 1)
        self._seed, self._shards = seed, [range(rank, total, world_size) for rank in ranks]
        count = max(1, min(self.num_envs, len(self._shards[0])))
        self._splits = [
            self._cleanup.enter_context(make_envs(each, count, can_resume=False, seed=seed)) for each in splits
        ]

    def _open_variant(self, name: str, changes: dict[str, Any]) -> BatchedEnv:
        key, main = f"callbacks.evaluation.variants.{name}", self._splits[0]
        require(
            re.fullmatch(r"[\w.+-]+", name) and name not in _TAKEN,
            f"{key} needs a name of letters, digits and any of ._+-, other than {' and '.join(_TAKEN)}.",
        )
        known = [field.name for field in fields(EnvConfig)]
        for changed in changes:
            hint = did_you_mean(changed, known) or f" For the constructor, write {{kwargs: {{{changed}: …}}}}."
            require(changed in known, f"{key} holds settings of env, and there is no env.{changed}.{hint}")
        require(
            type(main.config) is EnvConfig and not tasks_of(main.config),
            f"{key} changes a task that has an id. It cannot change a task set, or an environment given as an object.",
        )
        config = replace(main.config, **changes)
        config = config if config.id != main.config.id else replace(config, kwargs=main.config.kwargs | config.kwargs)
        envs = self._cleanup.enter_context(make_envs(config, len(main), can_resume=False, seed=self._seed))
        require(envs.spec == main.spec, f"{key} must have the task's spaces, {main.spec}. It has {envs.spec}.")
        return envs

    def measure(self, policy: Policy) -> dict[str, Any]:
        """Play all episodes and return their summary, which also becomes `latest`."""
        results = [self._play(policy, envs, self.keeps_samples and envs is self._splits[-1]) for envs in self._splits]
        self.played, self.latest = results[-1], summarize_splits(results, self._splits[-1].config)
        for name, envs in self._variants.items():
            self.latest.setdefault("variants", {})[name] = summarize(self._play(policy, envs), envs.config)
        return self.latest

    def play(self, policy: Policy, split: int = -1) -> list[EpisodeResult]:
        """Play the episodes with any policy, by default in the task of training. Every rank must call this."""
        return self._play(policy, self._splits[split])

    def _play(self, policy: Policy, envs: BatchedEnv, keep_samples: bool = False) -> list[EpisodeResult]:
        with self._stoppable() as check:
            options: dict[str, Any] = {
                "keep_steps": self.keeps_steps,
                "keep_samples": keep_samples,
                "max_length": self.max_length,
                "before_step": check,
            }
            ours = [evaluate(policy, envs, numbers, self._seed, **options) for numbers in self._shards]
        return [episode for shards in distributed.gather(ours) for shard in shards for episode in shard]

    def _metrics(self, policy: Policy) -> dict[str, float]:
        result = self.measure(policy)
        metrics = _logged(result, "eval") | _logged(result.get("training_levels", {}), "eval/training_levels")
        for name, summary in result.get("variants", {}).items():
            metrics |= _logged(summary, f"eval/{name}")
        for task, summary in result.get("tasks", {}).items():
            metrics |= {f"eval/{name}/{task}": summary[name] for name in ("return_mean", "success") if name in summary}
        if cut := result["episodes_cut"]:
            metrics["eval/episodes_cut"] = cut
            say(f"Warning: {cut} evaluation episodes had not ended, and were cut by callbacks.evaluation.max_length.")
        return metrics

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
    numbers = summary | {f"info/{name}": value for name, value in summary.get("info", {}).items()}
    return {f"{prefix}/{name}": value for name, value in numbers.items() if isinstance(value, float)}
