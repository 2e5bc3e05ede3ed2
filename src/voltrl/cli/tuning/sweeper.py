"""This Hydra sweeper has the keys of hydra-optuna-sweeper, whose release would hold Optuna at version 2."""

import math
import os
import shlex
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.plugins import Plugins
from hydra.plugins.sweeper import Sweeper
from omegaconf import OmegaConf
from optuna.trial import FrozenTrial, TrialState

from voltrl.checkpoint.migrations import settings_of_study
from voltrl.cli.config.compose import Config
from voltrl.cli.config.overrides import quoted, split_arguments
from voltrl.cli.config.rules import are_same_settings
from voltrl.cli.tuning.objective import Failure, objective_column
from voltrl.cli.tuning.space import Space
from voltrl.cli.tuning.study import Study
from voltrl.errors import UserError, require
from voltrl.identity import Identity, next_version
from voltrl.limits import MAX_JOBS, Limit, NonNegativeInt, PositiveInt
from voltrl.paths import user_path
from voltrl.system.files import locked
from voltrl.system.source import digest

_FRESH_SEEDS = 5


class OptunaSweeper(Sweeper):
    """`configs/hydra/sweeper/optuna.yaml` describes the arguments."""

    config: Any
    launcher: Any

    def __init__(
        self,
        n_trials: Annotated[PositiveInt, Limit(MAX_JOBS)],
        n_jobs: Annotated[PositiveInt, Limit(MAX_JOBS)] | None,
        direction: Literal["maximize", "minimize"],
        random_trials: Annotated[NonNegativeInt, Limit(MAX_JOBS)],
        seed: int,
        params: Any,
    ) -> None:
        self.n_trials, self.n_jobs, self.direction = n_trials, n_jobs, direction
        self.random_trials, self.seed, self.params = random_trials, seed, dict(params or {})

    def setup(self, *, hydra_context: Any, task_function: Any, config: Any) -> None:
        self.hydra_context, self.config = hydra_context, config
        self.launcher = Plugins.instance().instantiate_launcher(hydra_context, task_function, config)

    def sweep(self, arguments: list[str]) -> None:
        assert self.hydra_context is not None
        overrides = [*(f"{key}={value}" for key, value in self.params.items()), *arguments]
        parser = OverridesParser.create(config_loader=self.hydra_context.config_loader)
        space = Space(parser.parse_overrides(overrides), self.config.seed)
        config: Any = OmegaConf.to_container(self.config)
        root = user_path(str(self.config.get("run_dir") or config["hydra"]["sweep"]["dir"]))
        config["objective"] = objective = objective_column(config)
        del config["hydra"]
        identity = space.identity(config, self.direction)
        path = _study_folder(root, identity, config) / "study.log"
        busy = f"Another process is running the study {path}. Wait for it, or stop it."
        with locked(path.with_name(".study.log.lock"), busy):
            study = Study(path, space, self.direction, self.random_trials, self.seed)
            identity.write(path.parent)
            print(f"Study {path}: {study.spent} of {self.n_trials} trials are done.", flush=True)
            while (left := self.n_trials - study.spent) > 0:
                if not (trials := study.propose(min(left, self._trials_at_once(len(space.seeds))))):
                    print("The study found no settings that it has not tried, so it ends early.")
                    break
                self._run(study, space, trials)
            self._conclude(study, space, objective, root)

    def _trials_at_once(self, seeds: int) -> int:
        jobs = self.config.hydra.launcher.get("n_jobs") or 1
        jobs = jobs if jobs > 0 else max(1, (os.cpu_count() or 1) + 1 + jobs)  # joblib's −1 is every core
        return self.n_jobs or math.ceil(jobs / seeds)

    def _run(self, study: Study, space: Space, trials: Sequence[FrozenTrial]) -> None:
        jobs, seeds = [job for trial in trials for job in space.jobs(trial.params, study.path.parent)], len(space.seeds)
        self.validate_batch_is_legal(jobs[::seeds])
        outcomes = [result.return_value for result in self.launcher.launch(jobs, trials[0].number * seeds)]
        for outcome in outcomes:
            if isinstance(outcome, Failure) and outcome.lacks_objective:
                raise UserError(outcome.reason)
        for index, trial in enumerate(trials):
            done = study.finish(trial, outcomes[index * seeds : (index + 1) * seeds])
            verdict = f"failed. {done.user_attrs['reason']}" if done.value is None else f"gives {done.value:.6g}."
            print(f"Trial {done.number}, with {' '.join(space.settings(done.params))}, {verdict}", flush=True)

    def _conclude(self, study: Study, space: Space, objective: str, root: Path) -> None:
        done, failed = study.trials(TrialState.COMPLETE), study.trials(TrialState.FAIL)
        reasons = [trial.user_attrs["reason"] for trial in failed if "reason" in trial.user_attrs]
        require(done, f"Every trial of {study.path} failed. The last reason was: {''.join(reasons[-1:])}")
        best = study.best
        print(
            f"\n{len(done)} trials finished, and {len(failed)} failed. The best is trial {best.number}, whose "
            f"{objective} is {best.value:.6g}.\nThat figure is flattered by the choice, so measure it on fresh seeds:\n"
        )
        print("\n".join(map(shlex.join, self._commands(space, best, root))), flush=True)

    def _commands(self, space: Space, best: FrozenTrial, root: Path) -> list[list[str]]:
        """If a config file chose this sweeper, -m would start another study. Each seed then gets its own command."""
        flags = [flag for flag in split_arguments("train", sys.argv[1:])[0] if flag not in ("-m", "--multirun")]
        hydra = list(self.config.hydra.overrides.hydra)
        launcher = [word for word in hydra if word.lstrip("+").startswith(("hydra/launcher", "hydra.launcher"))]
        fixed = [word for key, word in space.fixed.items() if key not in ("objective", "accept_changes")]
        command, folder = ["voltrl", "train", *flags, *fixed, *space.settings(best.params)], f"{root}-best"
        seeds = [str(max(space.seeds) + 1 + number) for number in range(_FRESH_SEEDS)]
        if "hydra/sweeper=optuna" in hydra and not self.params:
            return [[*command[:2], "-m", *command[2:], f"seed={','.join(seeds)}", *launcher, _run_dir(folder)]]
        return [[*command, f"seed={seed}", _run_dir(f"{folder}/seed-{seed}")] for seed in seeds]


def _study_folder(root: Path, identity: Identity, config: Config) -> Path:
    """Return the folder of the latest study with this identity, or else a new one."""
    alike = {}
    for folder in sorted(root.glob("study-*"), key=lambda path: (len(path.name), path.name)):
        theirs = Identity.read(folder) or replace(identity, settings=settings_of_study(folder, identity.settings))
        if are_same_settings(identity.settings, theirs.settings, config):
            alike[folder] = theirs
    same = [folder for folder, theirs in alike.items() if not identity.changes_since(theirs)]
    if found := same or (config["accept_changes"] and list(alike)):
        return found[-1]
    return next_version(root / f"study-{digest(identity.settings)[:6]}")


def _run_dir(folder: str) -> str:
    return f"run_dir={quoted(folder) if ',' in folder else folder}"
