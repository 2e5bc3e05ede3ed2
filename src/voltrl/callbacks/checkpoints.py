"""When a run is saved."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal

import pytorch_lightning as pl
import torch

from voltrl.callbacks.checkpoint_folder import (
    SafeCheckpointIO,
    copy_checkpoint,
    glance_at,
    keep_earlier_best,
    remove_old_weights,
    remove_unused_files,
    require_readable,
    weights_file,
)
from voltrl.callbacks.loggers import MetricsCSV
from voltrl.callbacks.script_settings import script_identity, script_settings
from voltrl.callbacks.signals import REQUEUE_SIGNAL, StopRequest, requeue_slurm_job
from voltrl.checkpoint.format import Checkpoint, read_checkpoint, require_storable
from voltrl.core import EnvConfig
from voltrl.envs.suites.procgen_levels import unseen_levels
from voltrl.errors import DivergedError, Interrupted, OutOfTime, require
from voltrl.identity import Identity
from voltrl.limits import Positive
from voltrl.system import distributed
from voltrl.system.arguments import check_arguments
from voltrl.system.console import say
from voltrl.training.loop import data_of, is_finished

_SECONDS_BETWEEN_VOTES, _SECONDS_OF_SILENCE = 1, 3
_LATEST = "step"


class _PatientStop(StopRequest):
    """Says what a stop is waiting for if it takes long, as it does when a simulator hangs."""

    _reminder: threading.Timer | None = None

    def stop_listening(self) -> None:
        super().stop_listening()
        if self._reminder is not None:
            self._reminder.cancel()

    def _handle(self, number: int, frame: Any) -> None:
        if not self.signal:
            message = (
                "Waiting for the current step to end, in order to save and stop. If a simulator or its worker hangs, "
                "press Ctrl-C to stop at once. The run then resumes from its last checkpoint."
            )
            self._reminder = threading.Timer(_SECONDS_OF_SILENCE, say, [message], {"every_rank": True})
            self._reminder.daemon = True
            self._reminder.start()
        super()._handle(number, frame)


class Checkpoints(pl.callbacks.Checkpoint):
    """Keeps `last.ckpt` and `best.ckpt` in `checkpoints/` under the trainer's root folder. Either can be resumed.

    Saves after each evaluation, on a wall-clock period, and when a signal asks the run to stop, in which case it then
    raises `Interrupted` on every rank. An evaluation that a signal cuts short is played again when the run resumes.
    It holds the run's clock, and so also writes each epoch's end to `times.csv`.

    Args:
        every_seconds: The longest time between two saves. With None, the run saves only at evaluations.
        monitor: The metric, logged at an epoch's end, that decides the best checkpoint. By default that is the
            evaluated return, in Procgen on the training levels. A method that may not see the reward keeps its latest.
            With no environment, it is the least error on the held-out episodes.
        config: Primitives that describe the run, to be kept in its checkpoints.
        mode: Whether the highest value (`max`) or the lowest (`min`) is the best.
        keep: Also saves the weights of each evaluation in `checkpoints/weights/`, and keeps the latest so many, or all.
    """

    only_observes = True

    def __init__(
        self,
        every_seconds: Positive | None = 600,
        monitor: str | None = None,
        config: dict[str, Any] | None = None,
        mode: Literal["max", "min"] = "max",
        keep: int | bool | Literal["all"] = 0,
    ) -> None:
        check_arguments(self, "callbacks.checkpoints.")
        is_count = isinstance(keep, int) and keep >= 0
        require(is_count or keep == "all", f"callbacks.checkpoints.keep is a count of checkpoints or all, not {keep}.")
        self.keep: int | Literal["all"] = "all" if keep is True else keep
        self.every_seconds, self.monitor, self.config, self.mode = every_seconds, monitor or "", config, mode
        self.best: dict[str, Any] | None = None
        self.deadline = math.inf
        """When `time.monotonic()` passes this, the run is saved and stopped after its current update or evaluation."""
        self.identity: Identity | None = None
        """The command line sets this. A script's run gets one when it starts."""
        self._started = self._last_save = time.monotonic()
        self._stop = StopRequest()
        self._files: list[str] = []
        self._resumed_at = 0  # the trainer's own count is one less while an evaluation is owed
        self._is_evaluating = self._owes_evaluation = self._has_saved = False

    @property
    def best_model_path(self) -> str:
        """Lightning reads this for `ckpt_path="best"`."""
        return str(self.directory / "best.ckpt") if self.best else ""

    def setup(self, trainer: pl.Trainer, pl_module: Any, stage: str) -> None:
        self.directory = Path(trainer.default_root_dir) / "checkpoints"
        trainer.strategy.checkpoint_io = SafeCheckpointIO(self.directory, trainer.strategy.checkpoint_io)
        env = data_of(trainer).env
        if not self.monitor and env is None and data_of(trainer).held_out is not None:
            self.monitor, self.mode = f"val/{pl_module.validation_monitor}", "min"
        self.monitor = self.monitor or _default_monitor(pl_module, env)
        if self.config is None and stage == "fit":
            self.identity = script_identity(trainer)
        require_storable({**pl_module.hparams_initial, **pl_module.hparams}, "model")  # Lightning drops a lambda
        require_storable(env.to_dict() if env else {}, "env")
        require_storable({"config": self.config}, "Checkpoints")
        require_storable(pl_module.optimizer_settings, "optimizers")

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        distributed.on_first_rank(lambda: self._require_own_folder(trainer))
        self._times = MetricsCSV(trainer.default_root_dir, trainer.global_step, "times.csv")
        self._stop = _PatientStop()
        self._stop.listen()  # only now, to replace Lightning's handlers, which act in the middle of an update
        # Before each update, Lightning would still wait for the GPU to learn whether its own handler has run.
        trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None  # type: ignore[method-assign]
        self._is_evaluating, self._owes_evaluation = data_of(trainer).instead_of_batch is not None, False
        self._last_save = time.monotonic()
        if self.best is not None and trainer.ckpt_path is not None:
            source = Path(trainer.ckpt_path).with_name("best.ckpt")
            self.best = distributed.on_first_rank(lambda: self._inherit_best(source))

    def on_train_batch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule, *_: Any) -> None:
        self._is_evaluating = trainer.is_last_batch or is_finished(trainer)
        if self._is_evaluating:
            return  # it saves when that is done
        overdue = time.monotonic() - self._last_save >= (self.every_seconds or math.inf)
        signal, is_late, due = distributed.maximum([self._stop.signal, time.monotonic() > self.deadline, overdue])
        if signal or is_late or due:
            self._save(trainer)
        self._stop_if(trainer, signal, is_late)

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._is_evaluating = False
        logged: dict[str, Any] = {_LATEST: trainer.global_step, **trainer.callback_metrics}
        score = float(logged.get(self.monitor, math.nan))
        sign = 1 if self.mode == "max" else -1
        improved = math.isfinite(score) and (self.best is None or sign * score > sign * self.best["score"])
        if improved:
            if self.best is None:
                distributed.on_first_rank(lambda: keep_earlier_best(self.directory))
            self.best = {"monitor": self.monitor, "score": score, "updates": trainer.global_step}
            self.best |= {"mode": self.mode} if self.mode == "min" else {}
        self._times.log_metrics({"wall_seconds": time.monotonic() - self._started}, trainer.global_step)
        self._save(trainer, improved, with_weights=bool(self.keep))
        evaluated = [name for name in trainer.callback_metrics if name.startswith(("eval/", "val/"))]
        may_come = self.monitor.startswith("collect/") and "collect/return_mean" not in trainer.callback_metrics
        require(
            not evaluated or self.monitor in logged or (may_come and data_of(trainer).collects),
            f"callbacks.checkpoints.monitor={self.monitor} is not logged. Choose one of {', '.join(evaluated)}.",
        )
        if not is_finished(trainer):
            self._stop_if(trainer, *distributed.maximum([self._stop.signal, time.monotonic() > self.deadline]))

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._stop.stop_listening()
        if self.best is not None and self.monitor.startswith("val/"):
            score, updates = self.best["score"], self.best["updates"]
            say(f"{'Best':<12}best.ckpt is update {updates:,}, where {self.monitor} is {score:.4g}")

    def on_exception(self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException) -> None:
        self._stop.stop_listening()

    def on_save_checkpoint(self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: Checkpoint) -> None:
        data = data_of(trainer)
        checkpoint["run"] = {
            "config": self.config,
            "script": None if self.config else script_settings(trainer),
            "identity": self.identity and asdict(self.identity),
            "env": data.env and data.env.to_dict(),
            "seed": data.seed,
            "env_steps": data.env_steps,
            "data_return": data.data_return,
            "finished": is_finished(trainer) and not self._owes_evaluation,
            "owes_evaluation": self._owes_evaluation,
            "wall_seconds": time.monotonic() - self._started,
            "best": self.best,
            "files": self._files,
            "layout": _layout(trainer),
        }

    def on_load_checkpoint(self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: Checkpoint) -> None:
        self._resumed_at = checkpoint["global_step"]
        if (run := checkpoint.get("run")) is None:
            return
        self._started -= run["wall_seconds"]
        if self.config is None and self.identity is not None:
            stored = Identity.from_dict(run["identity"], trainer.ckpt_path)
            if stored and (edited := self.identity.changes_since(stored)):
                say(f"Changed: {', '.join(edited)}. A report keeps this run apart from those of either version.")
            self.identity = self.identity.continuing(stored)
        self.best = run["best"] if self._is_comparable(run["best"] or {}) else None
        old, now = run["layout"], _layout(trainer)
        if changes := [f"{name} {old[name]} → {new}" for name, new in now.items() if old.get(name, new) != new]:
            say(f"Changed: {', '.join(changes)}. The run is no longer bit-identical to an uninterrupted one.")

    def _require_own_folder(self, trainer: pl.Trainer) -> None:
        """A `last.ckpt` may be replaced only by a later state of its own run."""
        if not (last := self.directory / "last.ckpt").exists():
            return
        stored, updates = glance_at(last), max(trainer.global_step, self._resumed_at)
        require(
            stored and stored["run"]["seed"] == data_of(trainer).seed and stored["global_step"] <= updates,
            f"{trainer.default_root_dir} holds a run that this one would write over.\n"
            f'To continue that run, give fit ckpt_path="{last}". For a new run, choose another default_root_dir.',
        )

    def _save(self, trainer: Any, is_best: bool = False, with_weights: bool = False) -> None:
        trainer.lightning_module.stepper.require_finite_losses()
        for name, tensor in trainer.lightning_module.state_dict().items():
            if not tensor.isfinite().all():
                raise DivergedError(f"{name} is not finite at update {trainer.global_step}.")
        # Whatever a checkpoint refers to is on disk before it, and what only its predecessor needed goes after it.
        for logger in trainer.loggers:
            logger.save()
        with data_of(trainer).files_in(self.directory) as ours:
            self._files = [name for names in distributed.gather(ours) for name in names]
            if with_weights:
                trainer.save_checkpoint(weights_file(self.directory, trainer.global_step), weights_only=False)
            for name in ("best.ckpt", "last.ckpt") if is_best else ("last.ckpt",):
                trainer.save_checkpoint(self.directory / name, weights_only=False)
        if trainer.is_global_zero:
            remove_unused_files(self.directory, self._files)
            if with_weights and self.keep != "all":
                remove_old_weights(self.directory, trainer.global_step, self.keep)
        if not self._has_saved:
            distributed.on_first_rank(lambda: require_readable(self.directory / "last.ckpt"))
        self._files, self._has_saved, self._last_save = [], True, time.monotonic()

    def _vote(self, trainer: pl.Trainer, is_playing: bool) -> bool:
        """Whether any rank is still playing. If so, and any has been told to stop, they all save and stop here."""
        signal, any_playing = distributed.maximum([self._stop.signal, is_playing])
        if signal and any_playing:
            self._owes_evaluation = True
            self._save(trainer)
            self._stop_if(trainer, signal)
        return bool(any_playing)

    def _stop_if(self, trainer: pl.Trainer, signal: int, is_late: int = False) -> None:
        if not (signal or is_late):
            return
        stop = Interrupted(signal) if signal else OutOfTime()
        cause = stop.signal.name if isinstance(stop, Interrupted) else "trainer.max_time"
        say(f"Stopped by {cause}. Update {trainer.global_step:,} is saved in {self.directory / 'last.ckpt'}.")
        if signal == REQUEUE_SIGNAL and trainer.is_global_zero:
            requeue_slurm_job()
        trainer.strategy.barrier()  # a launcher may end the other ranks as soon as one exits
        raise stop

    def _inherit_best(self, source: Path) -> dict[str, Any] | None:
        """A run that continues in a new folder takes its best checkpoint along, or starts its search again."""
        if (own := self.directory / "best.ckpt").exists():
            best = glance_at(own).get("run", {}).get("best") or {}
            return self.best if self._is_comparable(best) else None
        checkpoint = read_checkpoint(source) if source.is_file() else {}
        if checkpoint.get("run", {}).get("best") != self.best:
            return None
        copy_checkpoint(source, checkpoint, self.directory)
        return self.best

    def _is_comparable(self, best: dict[str, Any]) -> bool:
        return (best.get("monitor"), best.get("mode", "max")) == (self.monitor, self.mode)


@contextmanager
def stoppable(trainer: Any) -> Iterator[Callable[[], None]]:
    """For playing episodes at an epoch's end: gives a check to call before each step, which lets a signal stop the run.

    Every rank must enter the block, and call no collective in it. The ranks vote once a second until all are done.
    """
    saver = next((each for each in trainer.callbacks if isinstance(each, Checkpoints) and each._is_evaluating), None)
    last_vote = time.monotonic()

    def check() -> None:
        nonlocal last_vote
        if saver is not None and time.monotonic() - last_vote > _SECONDS_BETWEEN_VOTES:
            saver._vote(trainer, True)
            last_vote = time.monotonic()

    yield check
    while saver is not None and saver._vote(trainer, False):
        pass


def _default_monitor(model: pl.LightningModule, env: EnvConfig | None) -> str:
    """A checkpoint must be chosen on what the method may see, or the result on all else would flatter it."""
    if not getattr(model, "sees_reward", True):
        return _LATEST
    return "eval/return_mean" if env is None or unseen_levels(env) == env else "eval/training_levels/return_mean"


def _layout(trainer: Any) -> dict[str, Any]:
    """What decides the bits of a result, besides the experiment."""
    return {
        "devices": trainer.world_size,
        "accelerator": trainer.strategy.root_device.type,
        "threads": torch.get_num_threads(),
        "precision": str(trainer.precision),
        "matmul_precision": torch.get_float32_matmul_precision(),
        "compile": getattr(trainer.lightning_module, "is_compiled", False),
        **trainer.lightning_module.trainer_settings.given,
    }
