"""This file turns a command line into a plain, resolved config."""

import argparse
import os
import re
import shlex
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

import hydra
import yaml
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.errors import HydraException, MissingConfigException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from voltrl.cli.config import resolvers  # noqa: F401  it registers them
from voltrl.cli.config.overrides import split_arguments, typed_values
from voltrl.cli.config.secrets import references_in
from voltrl.cli.config.source import CONFIGS, UserFoldersFirst, YamlFolders, config_dirs, read_text
from voltrl.errors import UserError, did_you_mean, did_you_mean_setting, require
from voltrl.system import trust, variables
from voltrl.system.arguments import convert
from voltrl.system.imports import files_on_the_way, is_library, open_project, project_folders
from voltrl.system.source import modules_named
from voltrl.system.temporary import environment, setting
from voltrl.system.tree import leaves, texts_in

Config = dict[str, Any]

_NEEDED = ("env.id", *(f"trainer.{key}" for key in ("accelerator", "devices", "num_nodes", "precision", "max_steps")))


@dataclass
class Job:
    """What a command knows besides its config. A sweep has one for each combination of its values.

    Attributes:
        typed: The text that the user typed for each key.
        command: A command line that runs only this job.
        run_dir: The `run_dir` as it was written, with any `${…}` unresolved.
        folders: Where the user's own modules may be: the working folder, beside each `--config-dir`, and in the
            `src/` of a project that is in either place.
        texts: The texts among the job's settings, which are the user's own and need no trust.
        references: What is stored in place of the texts that come from environment variables.
        trust, accept_changes: These two settings hold for one command, so a run does not store them.
        settings: Those of the job's settings that decide what it learns, before a dataset or `init_from` adds any.
        folder: The folder that a sweep chose for this job, or None outside a sweep.
        slot: The job's number among those that are running side by side on this machine.
        label: What begins each line that the job prints, if other jobs print at the same time.
    """

    typed: dict[str, str]
    command: str
    run_dir: str
    folders: list[str]
    texts: list[tuple[str, str]] = field(default_factory=list)
    references: variables.References = field(default_factory=dict)
    trust: bool = False
    accept_changes: bool = False
    settings: dict[str, Any] = field(default_factory=dict)
    folder: str | None = None
    slot: int | None = None
    label: str = ""

    def take_effect(self) -> None:
        """Tell this process what is the user's own. Each process that works on the job calls this."""
        project_folders[:] = self.folders
        trust.begin_command([text for _, text in self.texts], trust=self.trust)
        variables.begin_command(self.references)
        named = [found for name in modules_named(self.texts) for found in files_on_the_way(name)]
        if any(not (is_library(path) or module.startswith("voltrl")) for module, path in named):
            open_project()


class _JobError(BaseException):
    """Carries a job's exception past Hydra, which would announce it, and keeps it apart from errors in the config."""


def run_with_config(
    command: str,
    arguments: Sequence[str],
    function: Callable[[Config, Job], Any],
    on_error: Callable[[Exception, Job], Any] | None = None,
) -> None:
    """Call `function` with the command's config and its `Job`. With `-m`, call it once for each job.

    `on_error` gets the error of a job that fails, or whose config does not resolve. The other jobs then go on.
    Hydra's sweeper gets what either of the two returns.
    """
    flags, overrides = split_arguments(command, arguments)
    roots = [Path.cwd(), *(folder.parent for folder in config_dirs(flags))]
    folders = [*map(str, roots), *(str(root / "src") for root in roots if (root / "pyproject.toml").is_file())]
    project_folders[:] = folders  # a study looks there before any job has begun

    def run_job(composed: DictConfig) -> Any:
        unresolved = cast(Config, OmegaConf.to_container(composed))
        words = cast(list[str], OmegaConf.to_container(HydraConfig.get().overrides.task))  # with any ${…} left in
        alone = ["voltrl", command, *(flag for flag in flags if flag not in ("-m", "--multirun")), *words]
        job = Job(typed_values(words), shlex.join(alone), str(unresolved.get("run_dir")), folders)
        try:
            _check_keys(command, unresolved, job)
            return function(_resolve(composed, job), job)
        except Exception as error:
            if on_error is None:
                raise
            return on_error(error, job)

    @hydra.main(str(CONFIGS), command, version_base="1.3")
    def main(composed: DictConfig) -> Any:
        try:
            return run_job(composed)
        except Exception as error:
            raise _JobError(error) from None

    for plugin in (YamlFolders, UserFoldersFirst):
        Plugins.instance().register(plugin)
    argv = setting(sys, argv=[f"voltrl {command}", *flags, *overrides])
    try:
        with argv, _any_help_text(), environment(HYDRA_FULL_ERROR="1"):  # or Hydra itself exits
            return main()
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError) as error:
        failure: Exception = UserError(_explain(error, command, flags, overrides))
    except _JobError as carrier:
        failure = carrier.args[0]
    finally:
        trust.begin_command([], trust=False)
    raise failure


def _any_help_text() -> Any:
    """Python 3.14 refuses a help text that is not a string, and Hydra 1.3 has one."""
    if sys.version_info < (3, 14):
        return nullcontext()
    from unittest.mock import patch

    return patch.object(argparse.ArgumentParser, "_check_help", create=True)


def flatten(config: Config) -> dict[str, Any]:
    """Return the config's values by their dotted keys."""
    return dict(leaves(config, separator="."))


def experiment_list(flags: Sequence[str] = ()) -> str:
    """List the bundled experiments and those in a `--config-dir`, each with the comment on its file's second line."""
    files = {path.stem: path for folder in (CONFIGS, *config_dirs(flags)) for path in folder.glob("experiment/*.yaml")}
    lines = [(name, [*read_text(path).splitlines(), "", ""][1]) for name, path in sorted(files.items())]
    return "Experiments:\n" + "\n".join(f"  {name:<24}{line[2:] if line[:1] == '#' else ''}" for name, line in lines)


def _check_keys(command: str, config: Config, job: Job) -> None:
    """Catch the mistakes that Hydra would let through."""
    own = [key for key in yaml.safe_load(read_text(CONFIGS / f"{command}.yaml")) if key != "defaults"]
    deleted = [key for key in own if key not in config] + sorted((job.typed.keys() & _NEEDED) - flatten(config).keys())
    require(not deleted, f"{', '.join(deleted)} cannot be deleted. See {CONFIGS / command}.yaml for its value.")
    for key in ("model", "data", "env", "trainer"):
        require(isinstance(config.get(key, {}), dict), f"{key} is a group of settings, not one value.")
    require(
        not isinstance(config.get("experiment"), dict),  # Hydra itself reads the folders of hydra.searchpath
        "The experiment's first line must be `# @package _global_`, with no byte-order mark before it.",
    )
    known = [*own, *_groups(), "mpc"]
    for key in sorted(set(map(str, config)) - set(known)):
        if re.search(rf"\$\{{([^}}]*\W)?{re.escape(key)}\b", str(config)):
            continue  # a key of the user's own, which a ${…} refers to
        inner = [f"{name}.{key}" for name in known if isinstance(config.get(name), dict) and key in config[name]]
        require(not inner, f"There is no setting {key}. Did you mean {' or '.join(inner)}?")
        if key not in job.typed:
            hint = did_you_mean(key, known, cutoff=0.75)
            require(not hint, f"There is no setting {key}.{hint}")
            print(f"Warning: nothing uses the setting {key}.", file=sys.stderr)
    theirs = HydraConfig.get()  # Hydra's own output folders would stay empty
    require(theirs.run.dir == ".", f"hydra.run.dir={theirs.run.dir} does not apply here. Set run_dir.")
    require(theirs.sweep.subdir == ".", "hydra.sweep.subdir does not apply here. Set run_dir='runs/seed-${seed}'.")


def _groups() -> list[str]:
    return [path.name for path in CONFIGS.iterdir() if path.is_dir()]


def _resolve(composed: DictConfig, job: Job) -> Config:
    """Return the plain config, and note in the `job` which of its texts are the user's own, and which are secret."""
    try:
        config = cast(Config, OmegaConf.to_container(composed, resolve=True, throw_on_missing=True))
    except OmegaConfBaseException as error:
        raise UserError(f"{error.full_key}: {str(error).splitlines()[0]}") from None
    # A checkpoint could name its module after a path that the user must type, such as model.ckpt.
    job.texts = [(key, text) for key, text in texts_in(config) if not os.path.exists(text)]
    job.references = references_in(composed, config)
    job.trust, job.accept_changes = (convert(key, config.pop(key, False), bool) for key in ("trust", "accept_changes"))
    job.take_effect()
    return config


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
