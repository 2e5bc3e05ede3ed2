"""A job of a sweep returns its objective, which a tuning sweeper then improves."""

import math
from pathlib import Path
from typing import Any, Self

from voltrl.errors import DivergedError, UserError, did_you_mean
from voltrl.system.metrics_file import read_metrics


class NoObjectiveError(UserError):
    pass


class Failure(float):
    """A job that failed returns this NaN.

    Attributes:
        diverged: The same settings would fail again.
        lacks_objective: The run went well but has no objective, and so every other run would lack it too.
    """

    reason: str
    diverged: bool
    lacks_objective: bool

    @classmethod
    def of(cls, error: Exception, reason: str) -> Self:
        failure = cls(math.nan)
        failure.reason, failure.diverged = reason, isinstance(error, DivergedError)
        failure.lacks_objective = isinstance(error, NoObjectiveError)
        return failure


def objective_column(config: dict[str, Any]) -> str:
    """By default a study does not look at Procgen's unseen levels, since they are its test set."""
    has_test_levels = str(config["env"]["id"]).startswith("procgen/") and config["env"].get("num_levels") != 0
    return str(config["objective"] or ("eval/training_levels/return_mean" if has_test_levels else "eval/return_mean"))


def objective_of(folder: Path, column: str, *, is_needed: bool) -> float | None:
    """Return the column's last value in a finished run. Unless that `is_needed`, a run without one gives None."""
    is_finished = (folder / "result.json").exists()
    rows = read_metrics(folder / "metrics.csv") if is_finished else []
    if values := [row[column] for row in rows if column in row]:
        return float(values[-1])
    if not is_needed:
        return None
    if not is_finished:
        raise NoObjectiveError(f"{folder} stopped before its end, so it has no {column} yet. Run the command again.")
    columns = sorted(set().union(*rows))
    raise NoObjectiveError(
        f"The run logged no {column}.{did_you_mean(column, columns)} Set objective= to one of {', '.join(columns)}."
    )
