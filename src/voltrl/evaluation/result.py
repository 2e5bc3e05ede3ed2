"""A result joins an evaluation with the facts about the run. `result.json` holds one."""

from importlib import metadata
from typing import Any

from voltrl.checkpoint.format import Checkpoint
from voltrl.core import EnvConfig
from voltrl.envs.scores import reference_returns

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
