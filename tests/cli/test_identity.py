"""A result belongs to the code and the settings that made it."""

import os
import shutil
import sys
from pathlib import Path

import pytest
import yaml

from voltrl.cli.main import run
from voltrl.errors import UserError
from voltrl.identity import Identity
from voltrl.system.source import digest_of_code, source_of

from support import (
    POINT,
    ROOT,
    assert_same_run,
    command,
    differences,
    last_checkpoint,
    learned_state,
    report_table,
    result,
    shell,
    snapshot,
    tiny,
    train,
)

OWN = """
import pytorch_lightning
from voltrl.algorithms.fql import FQL
from voltrl.algorithms.sac import SAC
from own_terms import weight

class Own(SAC):
    def critic_loss(self, batch):
        return weight() * super().critic_loss(batch)

class OwnFlow(FQL):
    def __init__(self, spec, penalty: float = 0, **settings):
        super().__init__(spec, **settings)

class Reset(pytorch_lightning.Callback):
    def __init__(self, every=2, note=""):
        self.every = every

    def on_train_batch_end(self, trainer, module, *_):
        if trainer.global_step % self.every == 0:
            module.actor.trunk[0].reset_parameters()

class Watch(pytorch_lightning.Callback):
    only_observes = True
"""
SHORT = (*POINT, "trainer.max_steps=2", "baseline_seconds=0")
MINE = (*SHORT, "model._target_=own_method.Own")
RESET = "+callbacks.reset._target_=own_method.Reset"


@pytest.fixture(autouse=True)
def own_code(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    Path("own_method.py").write_text(OWN)
    set_weight(1)
    yield
    forget_modules()


def set_weight(weight):
    Path("own_terms.py").write_text(f"def weight():\n    return {weight}\n")
    forget_modules()


def forget_modules():
    for name in ("own_method", "own_terms"):
        sys.modules.pop(name, None)


def sweep(*words):
    run([*tiny(*words, "run_dir=sweep"), "-m"])
    return sorted(path.parent for path in Path("sweep").glob("*/config.yaml"))


def methods(*words):
    run(["report", "runs=sweep", "out=out", *words])
    return {row["Method"]: int(row["Seeds"]) for row in report_table("results")}


@pytest.mark.parametrize(
    ("edited", "is_same"),
    [
        ('"""A docstring."""\n\n\ndef f(x):  # a comment\n    """Another."""\n    return (x +\n 1)', True),
        ("def f(x):\n    return x + 2", False),
        ("def f(x):\n    return x + 1.0", False),
        ("def f(x):\n    return x - 1", False),
    ],
)
def test_only_what_code_does_counts(edited, is_same):
    assert (digest_of_code(edited) == digest_of_code("def f(x):\n    return x + 1")) == is_same


def test_a_method_s_source_is_what_it_imports_but_no_other_method_or_library(monkeypatch):
    monkeypatch.syspath_prepend(".")
    Path("lab/tasks").mkdir(parents=True)
    Path("lab/__init__.py").write_text("import scipy\nENTRY_POINT = 'lab.tasks.arm:Arm'")
    Path("lab/tasks/arm.py").write_text("def late():\n    from .. import physics")
    for name in ("physics", "unused"):
        Path(f"lab/{name}.py").touch()
    assert list(source_of(["lab"])) == ["lab", "lab.physics", "lab.tasks.arm"]
    modules = source_of(["own_method.Own"])
    assert {"own_terms", "voltrl.algorithms.sac.module", "voltrl.core.temporal_difference"} <= modules.keys()
    assert not [name for name in modules if name.startswith(("voltrl.algorithms.dreamer", "voltrl.report", "torch"))]
    assert "own_method" not in sys.modules


def test_a_sweep_trains_again_after_an_edit_and_the_report_keeps_the_versions_apart(capsys):
    old = sweep(*MINE, "seed=0,1")
    before = [*map(snapshot, old)]
    set_weight("1  # the paper's")
    assert sweep(*MINE, "seed=0,1") == old
    set_weight(2)
    assert len(sweep(*MINE, "seed=0,1,2")) == 5
    assert sorted(methods().values()) == [2, 3]
    assert "differ in own_terms.py" in capsys.readouterr().out
    assert methods("ignore=[code]") == {"sac": 5}
    set_weight(1)
    assert len(sweep(*MINE, "seed=0,1")) == 5
    assert [*map(snapshot, old)] == before


def test_an_edited_recipe_or_a_callback_that_acts_makes_another_job():
    def recipe(**settings):
        Path("configs/experiment").mkdir(parents=True, exist_ok=True)
        content = yaml.safe_dump({"defaults": ["sac", "_self_"], **settings})
        Path("configs/experiment/mine.yaml").write_text(f"# @package _global_\n{content}")
        return "--config-dir=configs", *SHORT[1:], "experiment=mine", "seed=range(1)"

    assert len(sweep(*recipe())) == 1
    assert len(sweep(*recipe(), "+callbacks.watch._target_=own_method.Watch")) == 1
    assert len(sweep(*recipe(model={"discount": 0.5}))) == 2
    assert len(sweep(*recipe(), RESET)) == 3
    assert len(sweep(*recipe(), RESET)) == len(sweep(*recipe())) == 3
    assert list(methods().values()) == [1, 1, 1]


def test_a_single_run_is_refused_after_an_edit_unless_that_is_accepted():
    before = snapshot(train("sweep/mixed", *MINE))
    set_weight(2)
    for budget in (2, 4):
        with pytest.raises(UserError, match=r"(?s)changed since.*\n  own_terms.py\n.*accept_changes=true"):
            train("sweep/mixed", *MINE, f"trainer.max_steps={budget}")
    assert snapshot("sweep/mixed") == before
    train("sweep/mixed", *MINE, "trainer.max_steps=3", "accept_changes=true")
    assert result(train("sweep/mixed", *MINE, "trainer.max_steps=4"))["updates"] == 4
    copies = [Path("sweep/mixed/source", folder, "own_terms.py").read_text()[-2] for folder in ("", "version-2")]
    assert copies == ["1", "2"]
    train("sweep/new", *MINE, "trainer.max_steps=4", "seed=1")
    assert list(methods().values()) == [1, 1]


def test_a_sweep_that_accepts_changes_goes_on_in_its_folder():
    (folder,) = sweep(*MINE, "seed=range(1)")
    set_weight(2)
    assert sweep(*MINE, "seed=range(1)", "trainer.max_steps=3", "accept_changes=true") == [folder]
    assert result(folder)["updates"] == 3


def test_a_run_keeps_a_callback_that_acts_and_takes_no_new_one():
    train("run", *SHORT, RESET, "trainer.max_steps=10")
    train("run", *SHORT, "trainer.max_steps=14")
    train("straight", *SHORT, RESET, "trainer.max_steps=14")
    assert differences(learned_state("run"), learned_state("straight")) == []
    for words in (["+callbacks.reset=null"], [RESET, "+callbacks.reset.every=3"]):
        with pytest.raises(UserError, match=r"\n  callbacks.reset\n"):
            train("run", *SHORT, *words)


def test_a_run_that_failed_before_its_first_checkpoint_needs_no_acceptance():
    set_weight("1 / 0")
    with pytest.raises(ZeroDivisionError):
        train("run", *MINE)
    set_weight(1)
    assert Identity.read(train("run", *MINE)).earlier == []


def test_a_run_without_an_identity_continues_with_a_note(capsys):
    shutil.copytree(ROOT / "tests/frozen/format1/sac", "run")
    train("run", "experiment=sac", "trainer.max_steps=14")
    assert "has no record of the code" in capsys.readouterr().out
    assert (result("run")["updates"], Identity.read(Path("run")).earlier) == (14, ["unrecorded"])


def test_a_study_starts_anew_after_an_edit():
    words = (*MINE, "hydra/sweeper=optuna", "hydra.sweeper.n_trials=1", "model.lr=interval(1e-4,1e-3)")
    for weight in (1, 1, 2):
        set_weight(weight)
        sweep(*words)
    assert [len(list(study.glob("*/result.json"))) for study in Path("sweep").glob("study-*")] == [1, 1]


def test_a_run_is_repeated_from_its_folder_after_the_code_has_moved_on():
    train("run", *MINE, RESET, "+width=8", "model.width=${width}", "+callbacks.reset.note='\\${literal}'")
    set_weight(50)
    words = ("--config-dir", "run/source/configs", "experiment=sac", "run_dir=again")
    done = shell(
        command("train", *words), env={**os.environ, "PYTHONSAFEPATH": "1", "PYTHONPATH": f"run/source:{ROOT}/tests"}
    )
    assert done.returncode == 0, done.stderr
    assert_same_run("run", "again")
    assert Identity.read(Path("run")).parts == Identity.read(Path("again")).parts
    assert last_checkpoint("again")["run"]["config"]["callbacks"]["reset"]["note"] == "${literal}"


def test_fine_tuning_goes_on_with_the_user_s_subclass_and_its_arguments():
    run(["collect", "policy=random", "env.id=toy_envs:Point-v0", "steps=60", "out=point.hdf5"])
    own = ("model._target_=own_method.OwnFlow", "+model.penalty=3", "data.dataset=point.hdf5", *SHORT[2:])
    train("offline", "experiment=fql", *own)
    tuning = ("experiment=fql_finetune", "init_from=offline/checkpoints/last.ckpt", *SHORT[2:])
    train("online", *tuning)
    header = last_checkpoint(train("online", *tuning, "trainer.max_steps=3"))["voltrl"]
    assert (header["algorithm"], header["arguments"]["penalty"]) == ("own_method.OwnFlow", 3)
    stock = train("stock", *tuning, "model._target_=voltrl.algorithms.fql.FQL")
    assert "penalty" not in last_checkpoint(stock)["voltrl"]["arguments"]
    with pytest.raises(UserError, match=r"trained with model._target_=own_method.OwnFlow, and this recipe has IQL"):
        train("other", *tuning, "experiment=iql_finetune")


def test_a_script_s_runs_have_identities_too():
    script = (
        "import sys, pytorch_lightning as pl, own_method\n"
        "from voltrl.algorithms.sac import SACDataModule\nfrom voltrl.callbacks import Checkpoints\n"
        "data = SACDataModule('toy_envs:Point-v0', env_steps=12, warmup_steps=10, batch_size=4)\n"
        "off = dict.fromkeys(['logger', 'enable_progress_bar', 'enable_model_summary'], False)\n"
        "trainer = pl.Trainer(callbacks=[Checkpoints()], default_root_dir=folder, max_epochs=-1, **off)\n"
        "trainer.fit(own_method.Own(data.spec, width=4), data)\n"
    )
    sys.path.append(os.getcwd())
    for weight in (1, 2):
        set_weight(weight)
        exec(script, {"folder": f"run{weight}"})
    old, new = (Identity(**last_checkpoint(f"run{weight}")["run"]["identity"]) for weight in (1, 2))
    assert new.changes_since(old) == ["own_terms.py"]
