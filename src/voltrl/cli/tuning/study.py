"""A `Study` is Optuna's, kept in one file of JSON lines. It goes on where a killed process left it."""

import math
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import optuna
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from voltrl.cli.tuning.objective import Failure
from voltrl.cli.tuning.space import Space
from voltrl.errors import UserError

FORMAT_VERSION = 1

_MOST_DRAWS = 500  # to find settings that no trial has had


class _AlreadyLocked:
    """One process holds the whole study. Optuna's lock for each write would outlast a process that is killed."""

    def acquire(self) -> bool:
        return True

    def release(self) -> None:
        pass


class Study:
    """A trial's settings follow from the seed, its number and the earlier results, so a kill does not change them."""

    def __init__(self, path: Path, space: Space, direction: Any, random_trials: int, seed: int) -> None:
        self.path, self._space, self._random_trials, self._seed = path, space, random_trials, seed
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        lines = path.read_bytes() if path.exists() else b""
        with path.open("ab") as file:
            file.truncate(lines.rfind(b"\n") + 1)  # a kill may have cut off the last line
        try:
            self._storage = JournalStorage(JournalFileBackend(str(path), _AlreadyLocked()))  # type: ignore[arg-type]
            self._study = optuna.create_study(
                storage=self._storage, study_name="voltrl", direction=direction, load_if_exists=True
            )
        except (ValueError, KeyError, TypeError) as error:
            raise UserError(f"{path} is damaged ({error}). Remove it. The study will find its runs again.") from None
        self._study.set_user_attr("format", FORMAT_VERSION)
        self._first_new = len(self._study.trials)
        self._left_open = self._study.get_trials(states=[TrialState.RUNNING])
        self._taken_up = {trial.number for trial in self._left_open}

    def trials(self, state: TrialState) -> list[FrozenTrial]:
        return self._study.get_trials(deepcopy=False, states=[state])

    @property
    def best(self) -> FrozenTrial:
        return self._study.best_trial

    @property
    def spent(self) -> int:
        return len(self._counted)

    @property
    def _counted(self) -> list[FrozenTrial]:
        """A trial that crashed under an earlier command is not counted, because its cause may have been fixed."""
        failed = [
            trial
            for trial in self.trials(TrialState.FAIL)
            if trial.user_attrs.get("diverged") or trial.number >= self._first_new or trial.number in self._taken_up
        ]
        return [*self.trials(TrialState.COMPLETE), *failed]

    def propose(self, count: int) -> list[FrozenTrial]:
        """Return the trials that were left open, or else `count` new ones unless the space is used up."""
        trials, self._left_open = self._left_open, []
        for trial in [trial for trial in trials if trial.params.keys() != self._space.distributions.keys()]:
            trials.remove(trial)
            self._taken_up.remove(trial.number)
            self._study.tell(trial.number, state=TrialState.FAIL)
        return trials or [new for _ in range(count) if (new := self._new_trial()) is not None]

    def finish(self, trial: FrozenTrial, outcomes: Sequence[float]) -> FrozenTrial:
        """Record the objective of each seed. If one of them failed, the trial has failed."""
        study_id = self._storage.get_study_id_from_name(self._study.study_name)
        live = optuna.Trial(self._study, self._storage.get_trial_id_from_study_id_trial_number(study_id, trial.number))
        if failures := [outcome for outcome in outcomes if not math.isfinite(outcome)]:
            first = failures[0]
            live.set_user_attr("reason", first.reason if isinstance(first, Failure) else f"The objective is {first}.")
            live.set_user_attr("diverged", first.diverged if isinstance(first, Failure) else True)
            self._study.tell(live, state=TrialState.FAIL)
        else:
            live.set_user_attr("seeds", dict(zip(map(str, self._space.seeds), outcomes, strict=True)))
            self._study.tell(live, fmean(outcomes))
        return self._study.get_trials(deepcopy=False)[trial.number]

    def _new_trial(self) -> FrozenTrial | None:
        if not self.trials(TrialState.WAITING):  # a kill between the next two calls leaves one
            if (values := self._untried_values()) is None:
                return None
            self._study.enqueue_trial(values)
        number = self._study.ask(self._space.distributions).number
        return self._study.get_trials(deepcopy=False)[number]

    def _untried_values(self) -> dict[str, Any] | None:
        """TPE ignores a failed trial, and would keep returning to what diverges. So it is shown one as the worst."""
        history = [*self._counted, *self.trials(TrialState.RUNNING)]
        worst = math.inf if self._study.direction == StudyDirection.MINIMIZE else -math.inf
        seed, distributions = (self._seed * 1_000_003 + len(self._study.trials)) % 2**32, self._space.distributions
        view = optuna.create_study(direction=self._study.direction)
        for trial in sorted(history, key=lambda trial: trial.number):
            if trial.value is not None or trial.user_attrs.get("diverged"):
                value = worst if trial.value is None else trial.value
                view.add_trial(optuna.create_trial(params=trial.params, distributions=distributions, value=value))
        samplers = [optuna.samplers.TPESampler(n_startup_trials=self._random_trials, seed=seed)]
        for view.sampler in [*samplers, *[optuna.samplers.RandomSampler(seed)] * _MOST_DRAWS]:
            if (values := view.ask(distributions).params) not in [trial.params for trial in history]:
                return values
        return None
