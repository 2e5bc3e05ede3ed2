"""Loggers that carry on where a resumed run does."""

import csv
import io
import os
import shlex
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from pytorch_lightning.loggers import Logger, TensorBoardLogger, WandbLogger
from pytorch_lightning.utilities import rank_zero_only

from voltrl.errors import UserError
from voltrl.system.console import say
from voltrl.system.extras import install_extra
from voltrl.system.files import set_aside, sync, write_error, write_file
from voltrl.system.metrics_file import read_metrics


class MetricsCSV(Logger):
    """Writes `metrics.csv` with one row for each update that logged anything.

    Args:
        resume_after: Keeps the file's rows up to this update. The later ones are about to be logged again.
    """

    def __init__(self, directory: str | os.PathLike[str], resume_after: int = 0, file: str = "metrics.csv") -> None:
        super().__init__()
        self.path, self.resume_after = Path(directory) / file, resume_after
        self._columns: list[str] = []
        self._last_step: int | None = None
        self._last_row: dict[str, str] = {}

    @property
    def name(self) -> str:
        return ""

    @property
    def version(self) -> str:
        return ""

    @property
    def save_dir(self) -> str:
        return str(self.path.parent)

    def log_hyperparams(self, params: Any, *_: Any, **__: Any) -> None:
        """The settings are in `config.yaml`."""

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        step = step or 0
        row = {"step": str(step), **{name: _cell(value) for name, value in metrics.items()}}
        if self._last_step is None or step < self._last_step or not row.keys() <= set(self._columns):
            return self._rewrite(row)
        # `self.log` adds to the row that `self.record` began. Only that line is then written again.
        replaced = self._lines([self._last_row]) if step == self._last_step else b""
        self._last_step, self._last_row = step, self._last_row | row if replaced else row
        try:
            with self.path.open("r+b") as file:
                file.seek(-len(replaced), os.SEEK_END)
                file.write(self._lines([self._last_row]))
                file.truncate()
        except OSError as error:
            raise write_error(self.path, error) from None

    @rank_zero_only
    def save(self) -> None:
        if self._last_step is not None:
            sync(self.path)

    def _rewrite(self, row: dict[str, str]) -> None:
        """Write the file anew, for a first row, a new column, or a step before the latest."""
        rows = {int(kept["step"]): kept for kept in read_metrics(self.path)}
        if self._last_step is None:
            if rows and not self.resume_after:
                say(f"This run starts anew, so the rows in {self.path} move to {set_aside(self.path, 'earlier').name}.")
            rows = {step: kept for step, kept in rows.items() if step <= self.resume_after}
        rows.setdefault(int(row["step"]), {}).update(row)
        names = {name for kept in rows.values() for name in kept}
        self._columns = sorted(names, key=lambda name: (name != "step", "/" in name, name))
        header = dict(zip(self._columns, self._columns, strict=True))
        write_file(self.path, self._lines([header, *(rows[step] for step in sorted(rows))]))
        self._last_step, self._last_row = max(rows), rows[max(rows)]

    def _lines(self, rows: Iterable[dict[str, str]]) -> bytes:
        text = io.StringIO()
        csv.DictWriter(text, self._columns, lineterminator="\n").writerows(rows)
        return text.getvalue().encode()


def _cell(value: Any) -> str:
    return repr(value if isinstance(value, int) else float(value))


def wandb_logger(
    save_dir: str, id: str, project: str = "voltrl", offline: bool | None = None, **options: Any
) -> WandbLogger:
    """Lightning's wandb logger, for the run with this id. By default it is offline unless wandb has a login."""
    if offline is None and not _wandb_can_start():
        offline = True
        runs = f"{shlex.quote(save_dir)}/wandb/offline-run-*"
        say(f"wandb has no login or is switched off, so it logs offline. Upload later with: wandb sync {runs}")
    return WandbLogger(save_dir=save_dir, id=id, project=project, offline=bool(offline), resume="allow", **options)


def _wandb_can_start() -> bool:
    """Whether wandb has a login for its server, or has been told what to do."""
    import wandb

    if "WANDB_MODE" in os.environ or wandb.run is not None:
        return True
    wandb.teardown()  # it reads its settings once, and an earlier run of this process may have been offline
    can_start = wandb.login(prompt=False, verify=False)
    wandb.teardown()  # or it would miss the variable by which Lightning makes it go offline
    return can_start


@contextmanager
def explaining_wandb() -> Iterator[None]:
    """For starting a run. wandb checks its login and its settings only then."""
    try:
        yield
    except Exception as error:
        is_unknown_setting = isinstance(error, TypeError) and "init() got an unexpected keyword" in str(error)
        if not (is_unknown_setting or type(error).__module__.startswith("wandb.")):
            raise
        raise UserError(
            f"wandb cannot start the run: {error}\nCheck logger.*, run `wandb login`, or set logger.offline=true."
        ) from None


def finish_wandb(loggers: Iterable[Logger], exit_code: int) -> None:
    """Lightning leaves a wandb run open. It would show as finished whatever happened, and get a sweep's next job."""
    for logger in loggers:
        if isinstance(logger, WandbLogger):
            import wandb

            logger.experiment.finish(exit_code=exit_code)
            wandb.teardown()  # or a later run of this process would log into this one's folder


class _TensorBoardLogger(TensorBoardLogger):
    @rank_zero_only
    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """Lightning would write `hparams.yaml` through OmegaConf, which refuses some text that has a `${` in it."""
        super().log_hyperparams(params, *args, **kwargs)
        write_file(Path(self.log_dir, self.NAME_HPARAMS_FILE), yaml.safe_dump(params, allow_unicode=True).encode())


def tensorboard_logger(save_dir: str, resume_after: int = 0) -> TensorBoardLogger:
    """Lightning's TensorBoard logger, writing to `tensorboard/`, and hiding what a stopped run logged too late."""
    try:
        return _TensorBoardLogger(
            save_dir, name="tensorboard", version="", default_hp_metric=False, purge_step=resume_after + 1
        )
    except ModuleNotFoundError:
        raise UserError(f"TensorBoard is not installed. To install it, run: {install_extra('tensorboard')}") from None
