import re
from pathlib import Path

import pytest

from voltrl.cli.main import run
from voltrl.errors import UserError

from support import POINT, callback, command, result, shell, tiny, train, train_until


def rows_in(text):
    return {Path(cells[0]).name: cells[1:] for line in text.splitlines()[1:-2] if (cells := re.split(r"  +", line))}


def status(capsys, folder="runs"):
    capsys.readouterr()
    run(["status", f"runs={folder}"])
    return rows_in(capsys.readouterr().out)


def test_each_way_for_a_run_to_end(capsys):
    train("runs/done", *POINT)
    train_until(13, "runs/stopped", *POINT)
    with pytest.raises(ZeroDivisionError):
        train("runs/deep/broken", *POINT, *callback("FailAt", update=6, rank=0))
    killing = callback("SignalAt", update=5, name="SIGKILL", ranks="all")
    assert shell(command(*tiny("run_dir=runs/killed", *POINT, *killing))).returncode == -9
    rows = status(capsys)
    assert rows["done"] == ["finished", "30/30 updates", f"{result('runs/done')['return_mean']:.1f}"]
    assert rows["stopped"][:2] == ["stopped", "12/30 updates"]
    assert rows["broken"] == ["failed", "4/30 updates", "ZeroDivisionError: the bug that this test planted"]
    assert rows["killed"] == ["failed", "4/30 updates", "It was killed, or its machine went down."]
    train("runs/deep/broken", *POINT)
    assert status(capsys, "runs/deep/broken")["broken"][0] == "finished"
    Path("picked").mkdir()
    for name, target in {"one": "runs/done", "loop": "picked"}.items():
        Path("picked", name).symlink_to(Path(target).absolute())
    assert status(capsys, "picked") == {"one": rows["done"]}


def test_a_sweep_shows_the_jobs_that_wait_and_those_that_could_not_start(capsys):
    with pytest.raises(UserError, match="1 job failed"):
        run(tiny("-m", *POINT, "model.width=8,-1,12,16", "model.lr=0.01", *callback("Status", width=12)))
    during = {name[:-7]: row[0] for name, row in rows_in(Path("status.txt").read_text()).items()}
    names = [f"sac-width_{width}" for width in (8, -1, 12, 16)]
    assert during == dict(zip(names, ["finished", "failed", "running", "queued"], strict=True))
    after = {name[:-7]: row for name, row in status(capsys).items()}
    assert [after[name][0] for name in names] == ["finished", "failed", "finished", "finished"]
    assert "model.width" in after["sac-width_-1"][-1]


def test_a_finished_job_that_waits_again_is_queued_and_a_running_one_is_listed_once():
    words = ("-m", *POINT, "model.width=8,12", *callback("Status", width=8))
    run(tiny(*words, "trainer.max_steps=2"))
    run(tiny(*words, "trainer.max_steps=2", "run_dir=runs/own-${model.width}"))
    states = {name.rpartition("-")[0]: row[0] for name, row in rows_in(Path("status.txt").read_text()).items()}
    assert states == {"own": "running", "sac-width_8": "finished", "sac-width_12": "queued"}


def test_a_job_finds_its_folder_when_other_keys_are_swept():
    run(tiny("-m", *POINT, "trainer.max_steps=2", "seed=1,2", "model.lr=0.01"))
    run(tiny("-m", *POINT, "trainer.max_steps=2", "seed=1", "model.lr=0.01,0.02"))
    names = sorted(path.parent.name[:-7] for path in Path("runs").glob("*/result.json"))
    assert names == ["sac-lr_0.02", "sac-seed_1", "sac-seed_2"]


def test_a_folder_without_runs_is_a_mistake():
    with pytest.raises(UserError, match="There is no folder runs"):
        run(["status"])
    with pytest.raises(UserError, match="There are no runs in"):
        run(["status", "runs=."])
