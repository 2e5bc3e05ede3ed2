"""Played episodes are summed up, and joined with the facts about the run. `result.json` holds the result."""

from collections.abc import Iterable, Sequence
from importlib import metadata
from typing import Any

import numpy as np

from voltrl.checkpoint.format import Checkpoint
from voltrl.core.env_config import EnvConfig
from voltrl.envs.scores import normalized_score, reference_returns
from voltrl.envs.suites.procgen_levels import unseen_levels
from voltrl.envs.task_sets import task_names, tasks_of
from voltrl.evaluation.playing import EpisodeResult


def summarize(results: Iterable[EpisodeResult], env: EnvConfig) -> dict[str, Any]:
    """A task set's score is the mean of its tasks' scores, and `tasks` has a summary of each."""
    ordered, tasks = sorted(results), tasks_of(env)
    _, returns, lengths = zip(*ordered, strict=True)
    flags = [result.success for result in ordered if result.success is not None]
    mean, success = float(np.mean(returns)), float(np.mean(flags)) if flags else None
    by_success = env.id.startswith(("metaworld/", "ogbench/")) and env.reference_returns is None and success is not None
    summary: dict[str, Any] = {
        "return_mean": mean,
        "return_median": float(np.median(returns)),
        "return_std": float(np.std(returns)),
        "length_mean": float(np.mean(lengths)),
        "length_median": float(np.median(lengths)),
        "length_std": float(np.std(lengths)),
        "score": 100 * (success or 0) if by_success else normalized_score(mean, env),
        "episodes": len(returns),
        "episodes_cut": sum(result.is_cut for result in ordered),
        "returns": list(returns),
        **({} if success is None else {"success": success}),
        **({"reward_is_shaped": True} if any(result.is_shaped for result in ordered) else {}),
    }
    if names := dict.fromkeys(name for result in ordered for name in result.info):
        summary["info"] = {
            name: float(np.mean([result.info[name] for result in ordered if name in result.info])) for name in names
        }
    if tasks:
        by_task = ([result for result in ordered if result.number % len(tasks) == n] for n in range(len(tasks)))
        summary["tasks"] = dict(zip(task_names(tasks), map(summarize, by_task, tasks), strict=True))
        scores = [task["score"] for task in summary["tasks"].values()]
        summary["score"] = None if None in scores else float(np.mean(scores))
    return summary


def splits_of(env: EnvConfig) -> list[EnvConfig]:
    """What an evaluation plays. The first gives the result, and the last is the task of training."""
    unseen = unseen_levels(env)
    return [env] if unseen == env else [unseen, env]


def summarize_splits(results: Sequence[Iterable[EpisodeResult]], env: EnvConfig) -> dict[str, Any]:
    """From the results in each of `splits_of(env)`."""
    summary, *others = (summarize(split, env) for split in results)
    for training in others:
        summary |= {"training_levels": training, "generalization_gap": training["return_mean"] - summary["return_mean"]}
    return summary


FORMAT_VERSION = 1

_NO_EVALUATION = {"return_mean": None, "return_std": None, "length_mean": None, "score": None, "episodes": 0}
_PACKAGES = (
    "voltrl",
    "torch",
    "pytorch-lightning",
    "gymnasium",
    "mujoco",
    "dm_control",
    "metaworld",
    "envpool",
    "ale-py",
)


def result_of(checkpoint: Checkpoint, env: EnvConfig | None, evaluation: dict[str, Any]) -> dict[str, Any]:
    run = checkpoint.get("run", {})
    return {
        "format": FORMAT_VERSION,
        "experiment": (run.get("config") or {}).get("experiment"),
        "env": env and env.id,
        "env_settings": env and _settings_of(env),
        "updates": checkpoint.get("global_step"),
        **{key: run.get(key) for key in ("seed", "env_steps", "wall_seconds", "data_return")},
        **(evaluation or _NO_EVALUATION),
        "reference_returns": env and reference_returns(env),
        "baselines": None,
        "versions": versions(),
    }


def _settings_of(env: EnvConfig) -> dict[str, Any]:
    """The wrappers, the constructor's arguments, and any other setting that is not at its default."""
    given = {key: value for key, value in env.to_dict().items() if key != "id" and value is not None}
    return {"wrappers": [], **given}


def versions() -> dict[str, str]:
    return {name: version for name in _PACKAGES if (version := _version(name))}


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
