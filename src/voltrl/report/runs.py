"""This file finds and reads run folders, for the one logged column that a report plots and ranks."""

import os
import re
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from voltrl.checkpoint.migrations import commit_of, upgrade_config
from voltrl.errors import UserError, did_you_mean, require
from voltrl.identity import Identity
from voltrl.limits import MAX_STORED_NESTING, parse_json, parse_yaml
from voltrl.paths import folders_down_to
from voltrl.system.metrics_file import read_metrics
from voltrl.system.tree import leaves

RETURN = "eval/return_mean"


@dataclass(frozen=True)
class Metric:
    column: str = RETURN
    lower_is_better: bool = False

    @classmethod
    def among(cls, columns: Collection[str], name: str, lower_is_better: bool) -> "Metric":
        """The name of an evaluation's column may be short: `success` is `eval/success`."""
        spellings = (name, f"eval/{name}", f"eval/{name}_mean", f"eval/info/{name}")
        found = next((column for column in spellings if column in columns or column == RETURN), None)
        listed = ", ".join(sorted(columns))
        require(found, f"No run has logged {name}.{did_you_mean(name, columns, 0.5)} The columns are {listed}.")
        return cls(str(found), lower_is_better)

    @property
    def is_return(self) -> bool:
        return self.column == RETURN

    @property
    def name(self) -> str:
        return "return" if self.is_return else self.column.removeprefix("eval/")

    @property
    def spellings(self) -> tuple[str, ...]:
        """What a file of published curves may call it."""
        return (self.name, self.column, "reward", "return_mean") if self.is_return else (self.name, self.column)

    @property
    def sign(self) -> int:
        """A value times this is higher for the better run."""
        return -1 if self.lower_is_better else 1

    def best(self, values: list[float]) -> float:
        return float(self.sign * np.nanmax(self.sign * np.array(values)))


_LAST = "checkpoints/last.ckpt"


@dataclass(frozen=True)
class Run:
    """
    Attributes:
        settings: Its config, by dotted key.
        result: Its `result.json`, which an unfinished run lacks.
        evaluations: `updates`, `steps`, `minutes` and `returns`, with a value for each time that the `metric` was
            logged. The `returns` are that metric's values.
        is_timed: Whether those minutes were measured, or spread evenly over the run.
        code: Its commit, and its changes if it had any. This is only for a run that has no `identity`.
        debug: The `debug=` preset that it was started with.
        start: For an online run from the weights of an offline run in the report: their `updates` and `minutes`.
    """

    name: str
    settings: dict[str, Any]
    result: dict[str, Any] | None
    evaluations: dict[str, np.ndarray]
    is_timed: bool
    code: str | None
    metric: Metric
    debug: str | None = None
    identity: Identity | None = None
    start: dict[str, float] | None = None

    @property
    def final(self) -> float | None:
        """The metric's value at the end of a finished run."""
        if self.result is None or self.metric.is_return:
            return (self.result or {}).get("return_mean")
        return self.evaluations["returns"][-1] if len(self.evaluations["returns"]) else None

    @property
    def counts(self) -> bool:
        """Whether it enters the statistics."""
        return self.result is not None and np.isfinite(np.array(self.final, float)).item()

    @property
    def is_offline(self) -> bool:
        return "data.env_steps" not in self.settings and "data.dataset" in self.settings

    @property
    def status(self) -> str:
        if self.result is None:
            return "unfinished"
        return "finished" if self.counts else "not evaluated" if self.final is None else "not finite"

    @property
    def anchors(self) -> dict[str, float]:
        """The returns to hold its own against, as far as they are known: `random`, `constant` and `data`."""
        result = (self.result or {}) if self.metric.is_return else {}
        blind = result.get("baselines") or {}
        values = {name: blind.get(name, {}).get("return_mean") for name in ("random", "constant")}
        values["data"] = result.get("data_return")
        return {name: float(value) for name, value in values.items() if value is not None and np.isfinite(value)}

    def outcome(self, weights: str) -> float:
        """The metric of the `final` weights, or the `best` of its evaluations."""
        assert self.final is not None
        return float(self.final) if weights == "final" else self.metric.best([self.final, *self.evaluations["returns"]])


def read_runs(
    folders: Sequence[Path], metric: str = RETURN, lower_is_better: bool = False
) -> tuple[list[Run], list[str]]:
    """The runs in and under these folders, and a note for each that cannot be read."""
    for folder in folders:
        require(folder.is_dir(), f"There is no folder {folder}. Set runs= to one that holds runs.")
    root = Path(os.path.commonpath([folder.absolute() for folder in folders]))
    runs, notes = [], []
    under = (found for top in folders for found in folders_down_to(_is_run, top.absolute()))
    every = {found.resolve(): found for found in under if _is_run(found)}.values()
    chosen = Metric.among(_columns(every) if metric != RETURN else (), metric if every else RETURN, lower_is_better)
    for folder in every:
        name = root.name if folder == root else folder.relative_to(root).as_posix()
        try:
            runs.append(_read(folder, name, chosen))
        except (OSError, ValueError, KeyError, TypeError, AttributeError, yaml.YAMLError, UserError) as error:
            notes.append(
                f"{name} is left out, as it cannot be read ({type(error).__name__}: {str(error).splitlines()[0]})."
            )
    missing = f"There is no run under {', '.join(map(str, folders))}."
    require(runs, "\n".join([missing, "A run has a config.yaml, or a script's Checkpoints callback saved it.", *notes]))
    return [replace(run, start=_start(run, runs)) for run in runs], notes


def _start(run: Run, runs: list[Run]) -> dict[str, float] | None:
    """The offline run is known by the end of `init_from`'s path, because folders may have moved together."""
    folder, _, file = str(run.settings.get("init_from")).rpartition("/checkpoints/")
    earlier = [other for other in runs if other.is_offline and f"/{folder}".endswith(f"/{other.name}")]
    if run.is_offline or not earlier:
        return None
    origin = max(earlier, key=lambda other: len(other.name))
    updates, returns, minutes = (origin.evaluations[key] for key in ("updates", "returns", "minutes"))
    if not len(updates):
        return None
    at = updates[-1]
    if kept := re.fullmatch(r"weights/update-(\d+)\.ckpt", file):
        at = int(kept[1])
    elif file == "best.ckpt":
        at = updates[np.nan_to_num(origin.metric.sign * returns, nan=-np.inf).argmax()]
    return {"updates": float(at), "minutes": float(np.interp(at, updates, minutes))}


def _columns(folders: Iterable[Path]) -> set[str]:
    columns: set[str] = set()
    for folder in folders:
        with suppress(OSError, UserError):  # such a run gets its note when it is read
            columns.update(*read_metrics(folder / "metrics.csv"))
    return columns


def _is_run(folder: Path) -> bool:
    return (folder / "config.yaml").is_file() or (folder / _LAST).is_file()


def _records(folder: Path) -> tuple[dict[str, Any], dict[str, Any] | None, Identity | None]:
    """A script writes none of these three files, but its last checkpoint holds what they would."""
    if (path := folder / "config.yaml").is_file():
        config = parse_yaml(path.read_bytes(), path.name, MAX_STORED_NESTING)
        upgrade_config(config, folder)
        return config, _json(folder / "result.json"), Identity.read(folder)
    from voltrl.checkpoint.format import read_checkpoint  # these import torch, which other runs' reports do without
    from voltrl.core import EnvConfig
    from voltrl.evaluation.result import result_of

    checkpoint = read_checkpoint(folder / _LAST)
    header, run = checkpoint["voltrl"], checkpoint["run"]
    known = {"experiment": header["algorithm"].rpartition(".")[2], "seed": run["seed"], "model": header["arguments"]}
    config = known | {"env": run["env"]} | (run.get("script") or run["config"] or {})
    env, evaluation = run["env"] and EnvConfig(**run["env"]), checkpoint["callbacks"].get("Evaluation", {})
    result = result_of(checkpoint, env, evaluation.get("latest", {})) if run["finished"] else None
    return config, result, Identity.from_dict(run["identity"], _LAST)


def _read(folder: Path, name: str, metric: Metric) -> Run:
    config, result, identity = _records(folder)
    settings = {"experiment": str(config["experiment"]), "seed": config["seed"]}
    stored = config.pop("stored", {})
    settings |= dict(leaves(stored.get("defaults", {}), separator=".")) | dict(leaves(config, separator="."))
    debug = (stored.get("typed") or {}).get("debug")
    logged = read_metrics(folder / "metrics.csv")
    rows = [row for row in logged if metric.column in row]
    columns = {"updates": "step", "steps": "env_steps", "returns": metric.column}
    evaluations = {key: np.array([float(row.get(column, 0)) for row in rows]) for key, column in columns.items()}
    times = {float(row["step"]): float(row["wall_seconds"]) for row in read_metrics(folder / "times.csv")}
    is_timed = all(update in times for update in [float(row["step"]) for row in logged if RETURN in row][:-1])
    if result is not None and rows:
        times.setdefault(float(logged[-1]["step"]), result["wall_seconds"])
    known = np.array(sorted({0.0: 0.0, **times}.items())).T
    evaluations["minutes"] = np.interp(evaluations["updates"], known[0], known[1], right=np.nan) / 60
    code = None if identity else commit_of(folder)
    run = Run(name, settings, result, evaluations, is_timed, code, metric, debug, identity)
    run.anchors  # noqa: B018  damaged ones are found here, where the run can be left out
    return run


def _json(path: Path) -> Any:
    return parse_json(path.read_bytes(), path.name) if path.exists() else None
