"""When a run is saved."""

import math
import time
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch

from voltrl.callbacks.checkpoint_folder import SafeCheckpointIO, copy_checkpoint, remove_unused_files
from voltrl.callbacks.loggers import MetricsCSV
from voltrl.callbacks.signals import REQUEUE_SIGNAL, StopRequest, requeue_slurm_job
from voltrl.core import distributed
from voltrl.core.checkpoint import Checkpoint, read_checkpoint
from voltrl.core.console import say
from voltrl.core.loop import data_of, is_finished
from voltrl.errors import Interrupted, require, require_positive


class Checkpoints(pl.callbacks.Checkpoint):
    """Keeps `last.ckpt` and `best.ckpt` in `checkpoints/` under the trainer's root folder. Either can be resumed.

    Saves after each evaluation, on a wall-clock period, and when a signal asks the run to stop, in which case it then
    raises `Interrupted` on every rank. It holds the run's clock, and so also writes each epoch's end to `times.csv`.

    Args:
        every_seconds: The longest time between two saves, or None.
        monitor: The metric, logged at an epoch's end, whose highest value makes the best checkpoint.
        config: Primitives that describe the run, to be kept in its checkpoints.
    """

    def __init__(
        self, every_seconds: float | None = 600, monitor: str = "eval/return_mean", config: dict[str, Any] | None = None
    ) -> None:
        require_positive(every_seconds=every_seconds)
        self.every_seconds, self.monitor, self.config = every_seconds, monitor, config
        self.best: dict[str, Any] | None = None
        self._started = self._last_save = time.monotonic()
        self._stop = StopRequest()
        self._files: list[str] = []

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        self.directory = Path(trainer.default_root_dir) / "checkpoints"
        trainer.strategy.checkpoint_io = SafeCheckpointIO()

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._times = MetricsCSV(trainer.default_root_dir, trainer.global_step, "times.csv")
        self._stop = StopRequest()
        self._stop.listen()  # only now, to replace Lightning's handlers, which act in the middle of an update
        self._last_save = time.monotonic()
        if self.best is not None and trainer.ckpt_path is not None:
            source = Path(trainer.ckpt_path).with_name("best.ckpt")
            self.best = distributed.on_first_rank(lambda: self._inherit_best(source))

    def on_train_batch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule, *_: Any) -> None:
        if trainer.is_last_batch or is_finished(trainer):
            return  # evaluation comes first, so that a resumed run never owes one
        overdue = time.monotonic() - self._last_save >= (self.every_seconds or math.inf)
        signal, due = distributed.maximum([self._stop.signal, overdue], pl_module.device)
        if signal or due:
            self._save(trainer)
        self._stop_if(signal, trainer)

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        score = float(trainer.callback_metrics.get(self.monitor, math.nan))
        improved = score > (-math.inf if self.best is None else self.best["score"])
        if improved:
            self.best = {"monitor": self.monitor, "score": score, "updates": trainer.global_step}
        self._times.log_metrics({"wall_seconds": time.monotonic() - self._started}, trainer.global_step)
        self._save(trainer, improved)
        evaluated = [name for name in trainer.callback_metrics if name.startswith("eval/")]
        require(
            not evaluated or self.monitor in trainer.callback_metrics,
            f"callbacks.checkpoints.monitor={self.monitor} is not logged. Choose one of {', '.join(evaluated)}.",
        )
        if not is_finished(trainer):
            self._stop_if(distributed.maximum([self._stop.signal], pl_module.device)[0], trainer)

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._stop.stop_listening()

    def on_exception(self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException) -> None:
        self._stop.stop_listening()

    def on_save_checkpoint(self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: Checkpoint) -> None:
        data = data_of(trainer)
        checkpoint["run"] = {
            "config": self.config,
            "env": data.env and data.env.to_dict(),
            "seed": data.seed,
            "env_steps": data.env_steps,
            "data_return": data.data_return,
            "finished": is_finished(trainer),
            "wall_seconds": time.monotonic() - self._started,
            "best": self.best,
            "files": self._files,
            "layout": _layout(trainer),
        }

    def on_load_checkpoint(self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: Checkpoint) -> None:
        if (run := checkpoint.get("run")) is None:
            return
        self._started -= run["wall_seconds"]
        self.best = run["best"] if run["best"] and run["best"]["monitor"] == self.monitor else None
        now = _layout(trainer)
        if changes := [f"{name} {old} → {now[name]}" for name, old in run["layout"].items() if old != now[name]]:
            say(f"Changed: {', '.join(changes)}. The run is no longer bit-identical to an uninterrupted one.")

    def _save(self, trainer: pl.Trainer, is_best: bool = False) -> None:
        for name, tensor in trainer.lightning_module.state_dict().items():
            require(
                tensor.isfinite().all(),
                f"{name} is not finite at update {trainer.global_step}. No checkpoint was replaced.\n"
                "Try a new run with a lower learning rate (init_from= keeps the weights).",
            )
        # Whatever a checkpoint refers to is on disk before it, and what only its predecessor needed goes after it.
        for logger in trainer.loggers:
            logger.save()
        with data_of(trainer).files_in(self.directory) as ours:
            self._files = [name for names in distributed.gather(ours) for name in names]
            for name in ("best.ckpt", "last.ckpt") if is_best else ("last.ckpt",):
                trainer.save_checkpoint(self.directory / name, weights_only=False)
        if trainer.is_global_zero:
            remove_unused_files(self.directory, self._files)
        self._files = []
        self._last_save = time.monotonic()

    def _stop_if(self, signal: int, trainer: pl.Trainer) -> None:
        if not signal:
            return
        stop = Interrupted(signal)
        say(
            f"Stopped by {stop.signal.name}. Update {trainer.global_step:,} is saved in {self.directory / 'last.ckpt'}."
        )
        if signal == REQUEUE_SIGNAL and trainer.is_global_zero:
            requeue_slurm_job()
        trainer.strategy.barrier()  # a launcher may end the other ranks as soon as one exits
        raise stop

    def _inherit_best(self, source: Path) -> dict[str, Any] | None:
        """A run that continues in a new folder takes its best checkpoint along, or starts its search again."""
        if not (self.directory / "best.ckpt").exists():
            checkpoint = read_checkpoint(source) if source.is_file() else {}
            if checkpoint.get("run", {}).get("best") != self.best:
                return None
            copy_checkpoint(source, checkpoint, self.directory)
        return self.best


def _layout(trainer: pl.Trainer) -> dict[str, Any]:
    """What decides the bits of a result, besides the experiment."""
    return {
        "devices": trainer.world_size,
        "accelerator": trainer.strategy.root_device.type,
        "threads": torch.get_num_threads(),
        "precision": str(trainer.precision),
        "compile": getattr(trainer.lightning_module, "is_compiled", False),
    }
