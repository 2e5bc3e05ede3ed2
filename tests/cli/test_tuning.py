import shlex
from pathlib import Path
from statistics import fmean

import optuna
import pytest
from filelock import FileLock
from optuna.storages.journal import JournalFileBackend, JournalStorage

from voltrl.cli.main import run
from voltrl.cli.run.sweep import run_sweep
from voltrl.errors import DivergedError, Interrupted, UserError

from support import POINT, result, tiny

STUDY = ("-m", *POINT, "hydra/sweeper=optuna", "run_dir=study")
RATES = "model.lr=tag(log,interval(1e-5,1))"


class Trainer:
    """Stands in for training. The return is best at a rate of 1e-3, and `fail` may raise."""

    def __init__(self, fail=lambda config, number: None):
        self.fail, self.configs = fail, []

    def __call__(self, config, given):
        self.configs.append(config)
        self.fail(config, len(self.configs))
        folder, rate = Path(config["run_dir"]), config["model"]["lr"]
        folder.mkdir(parents=True, exist_ok=True)
        value = config["seed"] - max(rate / 1e-3, 1e-3 / rate)
        (folder / "metrics.csv").write_text(f"step,eval/return_mean,train/rate\n1,99,\n2,{value},{rate}\n")
        (folder / "result.json").write_text("{}")


def tune(trials, *settings, trainer=None, folder="study"):
    run_sweep([*STUDY[:-1], f"run_dir={folder}", f"hydra.sweeper.n_trials={trials}", *settings], trainer or Trainer())
    return trials_in(folder)


def trials_in(folder):
    (path,) = Path(folder).glob("study-*/study.log")
    return optuna.load_study(study_name=None, storage=JournalStorage(JournalFileBackend(str(path)))).trials


def test_real_trials_average_their_seeds_one_diverges_and_the_last_line_runs(capsys):
    settings = ["trainer.max_steps=4", "model.lr=1e-3,1e30", "seed=1,2", "hydra.sweeper.n_trials=2"]
    run(tiny(*STUDY, *settings))
    finished, failed = sorted(trials_in("study"), key=lambda trial: trial.value is None)
    assert finished.value == fmean(result(path.parent)["return_mean"] for path in Path("study").glob("*/*/result.json"))
    assert (failed.state.name, failed.user_attrs["diverged"]) == ("FAIL", True)
    words, trainer = shlex.split(capsys.readouterr().out.splitlines()[-1]), Trainer()
    assert words[:3] == ["voltrl", "train", "-m"]
    run_sweep(words[2:], trainer)
    assert [(each["seed"], each["model"]["lr"]) for each in trainer.configs] == [(n, 1e-3) for n in range(3, 8)]


def test_a_study_that_is_stopped_and_extended_makes_the_same_trials():
    def stop(config, number):
        if number == 6:  # the third trial's second seed
            raise Interrupted(15)

    settings = (RATES, "model.width=int(interval(8,64))", "model.layers=range(1,4)", "hydra.sweeper.random_trials=2")
    straight = tune(5, *settings, "seed=1,2", folder="straight")
    with pytest.raises(Interrupted):
        tune(4, *settings, "seed=1,2", trainer=Trainer(stop))
    with next(Path("study").glob("*/study.log")).open("a") as file:
        file.write('{"op_code": 5, "work')
    resumed = tune(5, *settings, "seed=1,2", "trainer.devices=2", trainer=(trainer := Trainer()))
    assert [(trial.params, trial.value) for trial in resumed] == [(trial.params, trial.value) for trial in straight]
    assert len(trainer.configs) == 6
    assert {type(each["model"][key]) for each in trainer.configs for key in ("width", "layers")} == {int}


def test_only_a_trial_that_crashed_is_made_up_for():
    def fail(config, number):
        if number < 3:
            raise DivergedError("The loss is nan.") if number == 1 else RuntimeError("The disk is full.")

    assert [trial.state.name for trial in tune(3, RATES, trainer=Trainer(fail))] == ["FAIL", "FAIL", "COMPLETE"]
    assert [trial.state.name for trial in tune(3, RATES)] == ["FAIL", "FAIL", "COMPLETE", "COMPLETE"]


def test_the_search_leaves_what_diverges_and_nears_the_best():
    def fail(config, number):
        if config["model"]["lr"] > 0.01:
            raise DivergedError("The loss is nan.")

    guided = tune(16, RATES, "hydra.sweeper.random_trials=6", trainer=Trainer(fail))[6:]
    assert sum(trial.value is None for trial in guided) <= 3
    assert max(trial.value or -99 for trial in guided) > -2


def test_no_settings_are_tried_twice(capsys):
    trials = tune(9, "model.width=8,16", "model.layers=1,2", "hydra.sweeper.n_jobs=3", "hydra.sweeper.random_trials=1")
    assert len({tuple(trial.params.values()) for trial in trials}) == len(trials) == 4
    assert "ends early" in capsys.readouterr().out


@pytest.mark.parametrize(("direction", "choose"), [("minimize", min), ("maximize", max)])
def test_the_objective_and_its_direction_choose_the_best(direction, choose, capsys):
    trials = tune(3, RATES, "objective=train/rate", f"hydra.sweeper.direction={direction}")
    assert [trial.value for trial in trials] == [trial.params["model.lr"] for trial in trials]
    assert f"model.lr={choose(trial.value for trial in trials)} " in capsys.readouterr().out.splitlines()[-1]


def test_a_config_file_can_hold_the_study(capsys):
    Path("mine/experiment").mkdir(parents=True)
    Path("mine/experiment/search.yaml").write_text(
        "# @package _global_\ndefaults: [sac, override /hydra/sweeper: optuna, _self_]\n"
        "hydra:\n  sweeper:\n    n_trials: 2\n    params:\n      model.lr: interval(1e-4, 1e-2)\n      seed: 4,5\n"
    )
    run_sweep(["-m", "--config-dir", "mine", "experiment=search", "run_dir=study"], trainer := Trainer())
    assert [each["seed"] for each in trainer.configs] == [4, 5, 4, 5]
    assert capsys.readouterr().out.endswith(" seed=10 run_dir=study-best/seed-10\n")
    path = Path("mine/experiment/search.yaml")
    path.write_text(path.read_text() + "env_steps: 5000\n")  # its runs can no longer be compared with the first ones
    run_sweep(["-m", "--config-dir", "mine", "experiment=search", "run_dir=study"], trainer)
    assert len({each["run_dir"] for each in trainer.configs}) == 8


def test_a_setting_that_a_recipe_gains_makes_another_study_only_if_it_is_not_at_its_default():
    for words, studies in (([], 1), (["+data.burst=1", "+env.later=null"], 1), (["+data.burst=2"], 2), ([], 2)):
        run_sweep([*STUDY, RATES, "hydra.sweeper.n_trials=1", *words], Trainer())
        assert len(list(Path("study").glob("study-*"))) == studies


def test_a_wrong_objective_ends_the_study_after_one_trial():
    with pytest.raises(UserError, match=r"no eval/return\. Did you mean eval/return_mean"):
        tune(9, RATES, "objective=eval/return", trainer=(trainer := Trainer()))
    assert len(trainer.configs) == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ([*STUDY, "seed=1,2"], "nothing to tune"),
        ([*STUDY, RATES, "seed=interval(0,9)"], "List them"),
        ([*STUDY, "model.lr=tag(log,interval(0,1))"], r"interval\(0,1\).*low"),
        ([*STUDY, "model.lrr=interval(0,1)"], "Did you mean model.lr"),
        ([*STUDY, RATES, "hydra.sweeper.n_trials=0"], "^hydra.sweeper.n_trials must be"),
        (["-m", *POINT, RATES], "Add hydra/sweeper=optuna"),
    ],
)
def test_mistakes_are_refused_before_any_trial(settings, message):
    with pytest.raises(UserError, match=message):
        run_sweep(settings, trainer := Trainer())
    assert not trainer.configs


def test_a_study_has_one_process():
    tune(1, RATES)
    lock = FileLock(next(Path("study").glob("study-*")) / ".study.log.lock")
    with lock, pytest.raises(UserError, match="Another process is running the study"):
        tune(2, RATES)
