"""This file turns a command line into a plain, resolved config."""

import argparse
import os
import re
import shlex
import sys
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, cast
from unittest.mock import patch

import hydra
import yaml
from hydra._internal.utils import get_args_parser
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from voltrl.cli.config import families  # noqa: F401  it registers ${for_data:…}
from voltrl.cli.config.overrides import split_arguments, typed_values
from voltrl.cli.config.search_path import config_dirs, replacements, user_folders_first
from voltrl.cli.config.secrets import references_in
from voltrl.cli.config.yaml_files import check_top_level, read_text
from voltrl.errors import UserError, did_you_mean, did_you_mean_setting, require
from voltrl.system import trust, variables
from voltrl.system.arguments import convert
from voltrl.system.imports import files_on_the_way, is_library, open_project, project_folders
from voltrl.system.source import modules_named
from voltrl.system.temporary import environment, setting
from voltrl.system.tree import texts_in

Config = dict[str, Any]

_PACKAGE = Path(__file__).resolve().parents[2]
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parents[1] / "configs"
_NEEDED = ("env.id", *(f"trainer.{key}" for key in ("accelerator", "devices", "num_nodes", "precision", "max_steps")))

# `${for_env:ID,VALUE}` is a recipe's value for its own task, and null if the user chooses another. ID may hold a `*`.
OmegaConf.register_new_resolver(
    "for_env", lambda id, value, _root_: value if fnmatchcase(str(_root_.env.id), id) else None, replace=True
)
# `${for_pixels:VALUE}` is a recipe's value if the user observes rendered images, and otherwise null.
OmegaConf.register_new_resolver(
    "for_pixels", lambda value, _root_: value if _root_.env.obs in ("pixels", "both") else None, replace=True
)


class Given(set[str]):
    """The keys that the user set for one job.

    Attributes:
        values: The value of each key, as it was typed.
        swept: The keys that a config file sweeps over.
        command: A command line that runs only this job.
        run_dir: The `run_dir` as it was written, with any `${…}` unresolved.
        folder: The folder that the sweep chose for this job.
        launcher, sweeper: The names of Hydra's.
        sweep: The identity of the job's sweep, if its jobs share their imports.
        slot: The job's number among those that are running on this machine.
        label: What begins each line that the job prints, if other jobs print at the same time.
        folders: Where the user's own modules may be: the working folder, and beside each `--config-dir`.
        texts: The texts among the job's settings, which are the user's own and need no trust.
        references: What is stored in place of the texts that come from environment variables.
        trust, accept_changes: These two settings hold for one command, so a run does not store them.
        settings: Those of the job's settings that decide what it learns, before a dataset or `init_from` adds any.
    """

    values: dict[str, str]
    swept: set[str]
    command: str
    run_dir: str
    folder: str | None = None
    launcher: str
    sweeper: str
    sweep: str | None = None
    slot: int | None = None
    label: str = ""
    folders: list[str]
    texts: list[tuple[str, str]]
    references: variables.References
    trust: bool = False
    accept_changes: bool = False
    settings: dict[str, Any]

    def take_effect(self) -> None:
        """Tell this process what is the user's own. Each process that works on the job calls this."""
        project_folders[:] = self.folders
        trust.begin_command([text for _, text in self.texts], trust=self.trust)
        variables.begin_command(self.references)
        named = [found for name in modules_named(self.texts) for found in files_on_the_way(name)]
        if any(not (is_library(path) or module.startswith("voltrl")) for module, path in named):
            open_project()

    @property
    def is_parallel(self) -> bool:
        """Whether other jobs of its sweep run on this machine at the same time."""
        return self.launcher in ("joblib", "submitit_local")


class _JobError(BaseException):
    """Carries a job's exception past Hydra, which would announce it, and keeps it apart from errors in the config."""


def run_with_config(
    command: str,
    arguments: Sequence[str],
    function: Callable[[Config, Given], Any],
    on_error: Callable[[Exception, Given], Any] | None = None,
) -> None:
    """Call `function` with the command's config and the keys that the user set. With `-m`, call it once for each job.

    `on_error` gets the error of a job that fails, or whose config does not resolve. The other jobs then go on.
    Hydra's sweeper gets what either of the two returns.
    """
    flags, overrides = split_arguments(command, arguments)
    project_folders[:] = _project_folders(flags)  # a study looks there before any job has begun

    def run_job(composed: DictConfig) -> Any:
        given, unresolved = _given(command, flags), cast(Config, OmegaConf.to_container(composed))
        given.run_dir = str(unresolved.get("run_dir"))
        for path in replacements(flags, CONFIGS, HydraConfig.get().runtime.choices):
            print(f"Using {path}, in place of voltrl's own file of that name.")
        own = yaml.safe_load(read_text(CONFIGS / f"{command}.yaml"))
        del own["defaults"]
        known = [*own, *_groups(), "mpc"]
        try:
            needed = [key for key in _NEEDED if key in given and not found_at(unresolved, key.split("."))]
            needed += [key for key in own if key not in unresolved]
            require(not needed, f"{', '.join(needed)} cannot be deleted. See {CONFIGS / command}.yaml for its value.")
            for key in ("model", "data", "env", "trainer"):
                require(isinstance(unresolved.get(key, {}), dict), f"{key} is a group of settings, not one value.")
            check_top_level(unresolved, known, given)
            _require_our_folder()
            config = _resolve(composed)
            # A checkpoint could name its module after a path that the user must type, such as model.ckpt.
            given.texts = [(key, text) for key, text in texts_in(config) if not os.path.exists(text)]
            given.references = references_in(composed, config)
            for key in ("trust", "accept_changes"):
                setattr(given, key, convert(key, config.pop(key, False), bool))
            given.take_effect()
            return function(config, given)
        except Exception as error:
            if on_error is None:
                raise
            return on_error(error, given)

    @hydra.main(str(CONFIGS), command, version_base="1.3")
    def job(composed: DictConfig) -> Any:
        try:
            return run_job(composed)
        except Exception as error:
            raise _JobError(error) from None

    argv = setting(sys, argv=[f"voltrl {command}", *flags, *overrides])
    parser = setting(sys.modules["hydra.main"], get_args_parser=_hydra_s_parser)
    try:
        with argv, parser, user_folders_first(flags), environment(HYDRA_FULL_ERROR="1"):  # or Hydra itself exits
            return job()
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError) as error:
        failure: Exception = UserError(_explain(error, command, flags, overrides))
    except _JobError as carrier:
        failure = carrier.args[0]
    finally:
        trust.begin_command([], trust=False)
    raise failure


def _hydra_s_parser() -> argparse.ArgumentParser:
    """Python 3.14 refuses a help text that is not a string, and Hydra 1.3 has one."""
    with patch.object(argparse.ArgumentParser, "_check_help", create=True):
        return get_args_parser()


def flatten(config: Config, prefix: str = "") -> dict[str, Any]:
    """Return the config's values by their dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def found_at(node: Any, path: list[str]) -> list[Any]:
    """Return `[value]` for the value at this path of names, or `[]` if there is none."""
    if not path:
        return [node]
    return found_at(node[path[0]], path[1:]) if isinstance(node, dict) and path[0] in node else []


def experiment_list(flags: Sequence[str] = ()) -> str:
    """List the bundled experiments and those in a `--config-dir`, each with the comment on its file's second line."""
    files = {path.stem: path for folder in (CONFIGS, *config_dirs(flags)) for path in folder.glob("experiment/*.yaml")}
    lines = [(name, [*read_text(path).splitlines(), "", ""][1]) for name, path in sorted(files.items())]
    return "Experiments:\n" + "\n".join(f"  {name:<24}{line[2:] if line[:1] == '#' else ''}" for name, line in lines)


def _given(command: str, flags: Sequence[str]) -> Given:
    hydra_config = HydraConfig.get()
    words = cast(list[str], OmegaConf.to_container(hydra_config.overrides.task))  # as typed, with any ${…} left in
    given = Given(values := typed_values(words))
    given.launcher, given.sweeper = (hydra_config.runtime.choices[f"hydra/{name}"] for name in ("launcher", "sweeper"))
    given.values, given.swept = values, {key.lstrip("+") for key in hydra_config.sweeper.get("params") or ()}
    given.folders = _project_folders(flags)
    given.command = shlex.join(
        ["voltrl", command, *(flag for flag in flags if flag not in ("-m", "--multirun")), *words]
    )
    return given


def _project_folders(flags: Sequence[str]) -> list[str]:
    return [str(folder) for folder in (Path.cwd(), *(folder.parent for folder in config_dirs(flags)))]


def _require_our_folder() -> None:
    """Hydra's own output folders would stay empty."""
    ours = HydraConfig.get()
    require(ours.run.dir == ".", f"hydra.run.dir={ours.run.dir} does not apply here. Set run_dir.")
    require(ours.sweep.subdir == ".", "hydra.sweep.subdir does not apply here. Set run_dir='runs/seed-${seed}'.")


def _groups() -> list[str]:
    return [path.name for path in CONFIGS.iterdir() if path.is_dir()]


def _resolve(composed: DictConfig) -> Config:
    try:
        return cast(Config, OmegaConf.to_container(composed, resolve=True, throw_on_missing=True))
    except OmegaConfBaseException as error:
        raise UserError(f"{error.full_key}: {str(error).splitlines()[0]}") from None


def _explain(error: Exception, command: str, flags: list[str], overrides: list[str]) -> str:
    if isinstance(error, MissingConfigException) and error.missing_cfg_file and error.options:
        group, _, name = error.missing_cfg_file.rpartition("/")
        choices = f"The choices are {', '.join(error.options)}."
        if group == "experiment":
            choices = f"{experiment_list(flags)}\n{name} is not among them. If it is your own, add --config-dir FOLDER."
        return f"There is no {group} named {name}.{did_you_mean(name, error.options)}\n{choices}"
    if isinstance(error.__cause__, UserError):  # a plugin's constructor has refused a value
        return str(error.__cause__)
    if "does not support sweep type" in str(error):
        return "A plain sweep cannot list the values of an interval. Add hydra/sweeper=optuna to search it."
    if unknown := re.match(r"Could not override '([^']+)'", str(error)):
        key = unknown[1]
        adding = f" If your class takes an argument of that name, write +{key}=VALUE." if "." in key else ""
        return (
            f"There is no setting {key}.{did_you_mean_setting(key, _known_keys(command, overrides))}\n"
            f"Add --help to the command to see all its keys.{adding}"
        )
    return "\n".join(str(error).splitlines()[:4])


def _known_keys(command: str, overrides: list[str]) -> list[str]:
    groups = _groups()
    choices = [override for override in overrides if override.partition("=")[0] in groups]
    try:
        with hydra.initialize_config_dir(str(CONFIGS), version_base="1.3"):
            return [*groups, *flatten(cast(Config, OmegaConf.to_container(hydra.compose(command, choices))))]
    except HydraException:
        return groups
