"""Loggers that carry on where a resumed run does."""

import csv
import io
import netrc
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

from pytorch_lightning.loggers import Logger, TensorBoardLogger, WandbLogger
from pytorch_lightning.utilities import rank_zero_only

from voltrl.core.console import say
from voltrl.core.files import sync, write_error, write_file
from voltrl.errors import UserError


def read_metrics(path: Path) -> list[dict[str, str]]:
    """The rows of a `metrics.csv`, without their empty cells, and without a last line that a kill cut off."""
    text = path.read_text(encoding="utf-8") if path.exists() else ""
    lines = io.StringIO(text[: text.rfind("\n") + 1])
    return [{name: cell for name, cell in row.items() if cell} for row in csv.DictReader(lines)]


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
        if self._last_step is not None and step > self._last_step and row.keys() <= set(self._columns):
            try:
                with self.path.open("a", encoding="utf-8", newline="") as file:
                    file.write(self._lines([row]))
            except OSError as error:
                raise write_error(self.path, error) from None
        else:
            self._rewrite(row)
        self._last_step = max(step, self._last_step or 0)

    @rank_zero_only
    def save(self) -> None:
        if self._last_step is not None:
            sync(self.path)

    def _rewrite(self, row: dict[str, str]) -> None:
        """Write the file anew, for a first row, a new column, or more values for a step that has its row."""
        rows = {int(kept["step"]): kept for kept in read_metrics(self.path)}
        if self._last_step is None:
            rows = {step: kept for step, kept in rows.items() if step <= self.resume_after}
        rows.setdefault(int(row["step"]), {}).update(row)
        names = {name for kept in rows.values() for name in kept}
        self._columns = sorted(names, key=lambda name: (name != "step", "/" in name, name))
        header = dict(zip(self._columns, self._columns, strict=True))
        write_file(self.path, self._lines([header, *(rows[step] for step in sorted(rows))]).encode())

    def _lines(self, rows: Iterable[dict[str, str]]) -> str:
        text = io.StringIO()
        csv.DictWriter(text, self._columns, lineterminator="\n").writerows(rows)
        return text.getvalue()


def _cell(value: Any) -> str:
    return repr(value if isinstance(value, int) else float(value))


def wandb_logger(
    save_dir: str, id: str, project: str = "voltrl", offline: bool | None = None, **options: Any
) -> WandbLogger:
    """Lightning's wandb logger, for the run with this id. By default it is offline unless wandb has a login."""
    if offline is None and "WANDB_MODE" not in os.environ and not _has_wandb_login():
        offline = True
        say(f"wandb has no login, so it logs offline. Upload later with: wandb sync {save_dir}/wandb/offline-run-*")
    return WandbLogger(save_dir=save_dir, id=id, project=project, offline=bool(offline), resume="allow", **options)


def _has_wandb_login() -> bool:
    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    host = urlparse(os.environ.get("WANDB_BASE_URL", "https://api.wandb.ai")).netloc
    try:
        return host in netrc.netrc(os.environ.get("NETRC")).hosts
    except (OSError, netrc.NetrcParseError):
        return False


def tensorboard_logger(save_dir: str, resume_after: int = 0) -> TensorBoardLogger:
    """Lightning's TensorBoard logger, writing to `tensorboard/`, and hiding what a stopped run logged too late."""
    try:
        return TensorBoardLogger(
            save_dir, name="tensorboard", version="", default_hp_metric=False, purge_step=resume_after + 1
        )
    except ModuleNotFoundError:
        raise UserError('logger=tensorboard needs the tensorboard package: pip install ".[tensorboard]".') from None
