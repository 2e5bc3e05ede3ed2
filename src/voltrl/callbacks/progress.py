"""What a person sees while a run trains."""

import time
from collections import deque
from typing import Any

import pytorch_lightning as pl
import rich.progress
import torch
from rich.table import Column

from voltrl.callbacks.evaluation import Evaluation
from voltrl.core import Algorithm
from voltrl.system.console import can_draw_bars, format_duration, plural, say
from voltrl.training.loop import data_of

_SECONDS_BETWEEN_LINES = 60


class Progress(pl.callbacks.ProgressBar):
    """A summary, then one bar over the whole run. Outside a terminal, a plain line per evaluation or minute."""

    only_observes = True

    def __init__(self) -> None:
        super().__init__()
        self._bar: rich.progress.Progress | None = None
        self._enabled = True

    def enable(self) -> None:
        self._enabled = True

    def disable(self) -> None:
        self._enabled = False

    def print(self, *args: Any, **kwargs: Any) -> None:
        say(" ".join(map(str, args)))

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if not self._enabled:
            return
        for label, text in _summary(trainer, pl_module):
            say(f"{label:<12}{text}")
        self._last_line = _clock(trainer)
        self._marks = deque([(self._last_line, trainer.global_step)], maxlen=120)  # a minute or more, for the rate
        if can_draw_bars():
            status = rich.progress.TextColumn("{task.description}", table_column=Column(no_wrap=True))
            self._bar = rich.progress.Progress(rich.progress.BarColumn(None), status, refresh_per_second=2, expand=True)
            self._task = self._bar.add_task("", total=data_of(trainer).total_updates, completed=trainer.global_step)
            self._bar.start()

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any) -> None:
        now = _clock(trainer)
        if self._enabled and now - self._marks[-1][0] > 0.5:
            self._marks.append((now, trainer.global_step))
            if self._bar is not None or now - self._last_line > _SECONDS_BETWEEN_LINES:
                self._show(trainer)

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if self._enabled:
            self._show(trainer)

    def on_train_end(self, *_: Any) -> None:
        if self._bar is not None:
            self._bar.stop()
            self._bar = None

    def on_exception(self, *_: Any) -> None:
        self.on_train_end()

    def _show(self, trainer: pl.Trainer) -> None:
        self._last_line = _clock(trainer)
        done, total, (since, done_then) = trainer.global_step, data_of(trainer).total_updates, self._marks[0]
        rate = (done - done_then) / max(self._last_line - since, 1e-9)
        parts = [f"{done:,}{f'/{total:,}' if total else ''} updates", f"{rate:.{0 if rate >= 10 else 2}f}/s"]
        if total and rate:
            parts.append(f"{format_duration((total - done) / rate)} left")
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(callback, Evaluation) and callback.latest:
                parts.append(f"return {callback.latest['return_mean']:.1f}")
        if self._bar is None:
            say("  ".join(parts))
        else:
            self._bar.update(self._task, completed=done, description="  ".join(parts))


def _clock(trainer: pl.Trainer) -> float:
    """This clock stands still during compiling, which says nothing of the time that is left."""
    compilation = getattr(trainer.lightning_module, "compilation", None)
    return time.monotonic() - (0 if compilation is None else compilation.seconds)


def _summary(trainer: pl.Trainer, model: Any) -> list[tuple[str, str]]:
    data, device = data_of(trainer), trainer.strategy.root_device
    parameters = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    if device.type == "cuda":
        kind = torch.cuda.get_device_name(device)
    else:
        kind = f"{device.type} with {plural(torch.get_num_threads(), 'thread')}"
    parts = model.describe_observation() if isinstance(model, Algorithm) else {}
    task = data.env.id if data.env else "no environment, so no evaluation"
    if data.env and data.env.max_episode_steps:
        task += f", cut after {data.env.max_episode_steps:,} steps"
    name, package = type(model).__name__, type(model).__module__.partition(".")[0]
    name += "" if package in ("voltrl", "__main__") else f" from {package}"
    return [
        ("Algorithm", f"{name}, {parameters:,} parameters, seed {data.seed}"),
        ("Data", data.summary()),
        ("Task", f"{task}; {data.spec}"),
        *(("Observation", f"{name}: {line}" if name else line) for name, line in parts.items()),
        ("Devices", f"{trainer.world_size} × {kind}, precision {trainer.precision}"),
        ("Run folder", trainer.default_root_dir),
    ]
