"""Rules that join the keys of a training config, and which of them may change when a run continues."""

from pathlib import Path
from typing import Any

from voltrl.cli.compose import Config, Given, experiment_list, flatten
from voltrl.errors import require

_BOOKKEEPING = ("run_dir", "run_id", "ckpt_path", "data.env_steps", "inherit", "inherited")
_MAY_CHANGE = ("env_steps", "trainer.", "logger", "video", "compile", "callbacks.", "data.eval_", "data.storage")


def settle_budget(config: Config, given: Given) -> None:
    """A budget that the user gives replaces the recipe's. Given both, the first that is reached ends the run."""
    require("model" in config and "data" in config, f"Choose an experiment with experiment=NAME.\n{experiment_list()}")
    trainer, online = config["trainer"], "env_steps" in config["data"]
    require(
        online or config["env_steps"] is None,
        f"{config['experiment']} learns offline, so env_steps has no meaning for it. Set trainer.max_steps instead.",
    )
    if "trainer.max_steps" in given and "env_steps" not in given and trainer["max_steps"] != -1:
        config["env_steps"] = None
    if "env_steps" in given and "trainer.max_steps" not in given and config["env_steps"] is not None:
        trainer["max_steps"] = -1
    require("data.env_steps" not in given, "Set env_steps, not data.env_steps.")
    if online:
        config["data"]["env_steps"] = config["env_steps"]
    require(trainer["max_steps"] != 0, "trainer.max_steps must be at least 1.")
    require(budget(config) != (None, -1), "The run has no end. Set trainer.max_steps or env_steps.")


def budget(config: Config) -> tuple[int | None, int]:
    return config["env_steps"], config["trainer"]["max_steps"]


def is_incidental(key: str) -> bool:
    """Whether a run may continue with another value of this setting."""
    return key in _BOOKKEEPING or key.startswith(_MAY_CHANGE)


def check_changes(saved: Config, config: Config, where: Path) -> list[str]:
    """Describe the settings that differ from the saved run's. Refuses those that would make it another experiment."""
    fix = "Give another run_dir for a new run, and init_from=FILE to start it from saved weights."
    require(
        saved.get("experiment") == config["experiment"],
        f"{where} belongs to experiment={saved.get('experiment')}, not {config['experiment']}.\n{fix}",
    )
    old, new = flatten(saved), flatten(config)
    changed = [key for key in old | new if old.get(key) != new.get(key) and key not in _BOOKKEEPING]
    refused = [key for key in changed if not _may_change(key, old, new)]
    lines = "".join(f"\n  {key} is {_show(new.get(key))}, but was {_show(old.get(key))}" for key in refused[:8])
    more = f"\n  and {len(refused) - 8} more" if len(refused) > 8 else ""
    require(not refused, f"These settings cannot change in the run at {where}:{lines}{more}\nSet them back. {fix}")
    told = [key for key in changed if key in old or (new[key] and not key.startswith("callbacks."))]  # not new defaults
    return [f"{key} {_show(old.get(key))} → {_show(new.get(key))}" for key in told]


def _may_change(key: str, old: Config, new: Config) -> bool:
    if key == "data.dataset":  # the file may have moved; the DataModule compares its content
        return _file_names(old.get(key)) == _file_names(new.get(key))
    added_by_a_later_release = key not in old and not key.startswith("env.kwargs.")
    return added_by_a_later_release or key.startswith(_MAY_CHANGE)


def _file_names(dataset: Any) -> list[str]:
    return [Path(str(member)).name for member in (dataset if isinstance(dataset, list) else [dataset])]


def _show(value: Any) -> str:
    return "null" if value is None else str(value)
